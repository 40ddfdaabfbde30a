"""Tool calls, and the guards and reviews that stand before calls, messages and replies."""
