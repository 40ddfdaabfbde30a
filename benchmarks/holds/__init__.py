"""Measures how long extreme inputs hold the event loop."""
