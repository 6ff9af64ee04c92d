"""PettingZoo's games, parallel or in turns, in the worker pool."""
