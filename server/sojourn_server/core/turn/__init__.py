"""Turns: a message, the model calls that answer it, and steering and cancelling them."""
