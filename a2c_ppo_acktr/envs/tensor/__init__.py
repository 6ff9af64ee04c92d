"""Environments that step as tensors, on the training device."""
