"""Libraries that step a batch of numpy arrays."""
