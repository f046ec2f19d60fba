"""`train.recompute: tiled`: running the parts of a layer that go token by token on a few tokens at a time."""
