"""A run: its plan, its parts, its loop and its evaluation."""
