"""One environment as its author wrote it: its code, its randomness and its state."""
