"""Brings workers and their calls together. The sessions decide, and this only carries messages."""
