"""The conversation view: all that an end user is shown."""
