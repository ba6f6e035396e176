"""The error for bad input, wherever it is found."""


class UsageError(Exception):
    """The user asked for something that can't work. The message names the cause and the fix."""
