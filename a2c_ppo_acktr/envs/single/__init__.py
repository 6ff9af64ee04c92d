"""One Gymnasium environment: finding it, building it and stepping it."""
