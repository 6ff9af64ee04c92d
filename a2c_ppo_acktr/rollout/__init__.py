"""The rollout: its storage, and the players and the collector that fill it."""
