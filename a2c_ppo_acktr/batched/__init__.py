"""Only ``batched.physics``: the public names for a task of one's own."""
