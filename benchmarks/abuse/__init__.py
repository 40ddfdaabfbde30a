"""What one caller can do to another: `make abuse`."""
