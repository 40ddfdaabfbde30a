"""What keeps a replay from beginning."""


class ReplayError(Exception):
    """A recording, the config or an option cannot be used. The message names the cause."""
