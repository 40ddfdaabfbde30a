"""What operators do to a whole store: back it up, verify it and copy it."""
