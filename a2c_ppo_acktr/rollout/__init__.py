"""The rollout, on the training device."""
