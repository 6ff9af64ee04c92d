"""The classes that a batched task of your own is written with. See ``batched.physics``."""
