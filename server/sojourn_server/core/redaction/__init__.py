"""Taking one message out of a journal."""
