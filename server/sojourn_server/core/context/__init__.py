"""The model's context: what it is sent, and how that is kept within its window."""
