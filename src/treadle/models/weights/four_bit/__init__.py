"""QLoRA's frozen weights: which are held in 4 bits, how they are read, and the modules that compute with them."""
