"""The error for bad input, wherever it is found, and the words for any other."""

import traceback


class UsageError(Exception):
    """The user asked for something that can't work. The message names the cause and the fix."""


def describe(error: Exception) -> str:
    """Why a test couldn't be probed to the end, with a first line that can stand alone."""
    if isinstance(error, UsageError):
        return str(error)
    heading = f"an internal {type(error).__name__} ended the trials"
    advice = "It arose outside the test, in pytest-raceprobe or another plugin: please report it."
    return f"{heading}\n{advice}\n\n{''.join(traceback.format_exception(error))}"
