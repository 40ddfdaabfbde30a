"""Sends what the store owes to webhooks. None of it wakes or holds a session."""
