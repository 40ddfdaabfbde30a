"""Each feature of Sojourn at a small size and at large ones."""
