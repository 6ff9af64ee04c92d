"""The settings, and the files that hold them."""
