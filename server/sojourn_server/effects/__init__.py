"""The I/O that events begin. Each kind of effect has a runner, which never sees the state."""
