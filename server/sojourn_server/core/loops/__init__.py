"""Loops: recurring work, as a turn, a plan, one wait, and again."""
