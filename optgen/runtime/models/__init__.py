"""Parameter groups, and one optimizer, for a whole model."""
