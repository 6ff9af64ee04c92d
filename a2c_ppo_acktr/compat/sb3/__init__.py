"""Models that Stable-Baselines3 saved."""
