"""Batched simulators on the host, behind a bridge to the training device."""
