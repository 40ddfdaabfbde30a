"""The Sojourn server."""
