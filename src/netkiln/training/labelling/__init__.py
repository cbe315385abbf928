"""Training a network to choose a class, for the whole image or for each pixel."""
