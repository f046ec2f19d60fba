"""The two implementations of `Decoder`, and the check that chooses between them."""
