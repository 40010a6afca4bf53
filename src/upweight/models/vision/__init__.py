"""Models that see images, and how images reach them."""
