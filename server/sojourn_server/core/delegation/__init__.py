"""Delegation: subagents, handoffs, and the messages between a parent and its children."""
