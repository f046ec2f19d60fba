"""Each objective's settings, and what it declares to the other layers. Its behaviour is in `treadle.objectives`."""
