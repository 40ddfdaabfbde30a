"""Workflows: graphs of steps, whose answers must pass their checks."""
