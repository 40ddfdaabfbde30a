"""What operators do to a deployment: back up, verify, copy, expire and check."""
