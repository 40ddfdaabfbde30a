"""The session as a whole: its birth, its copies, its spec, and pausing it."""
