"""Takes a trained policy out of its run: to call, to watch, to export, to record."""
