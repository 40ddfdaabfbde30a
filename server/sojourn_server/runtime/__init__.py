"""Drives the core: commits what it decides, tells clients, runs steps, sleeps and wakes."""
