"""How a site is spelled: `module::function::text`, or a `jitter` label by itself.

A native thread has no lines. Its sites are moments, such as "<native woken>", and one that follows
a line's site counts only once the thread's process has come to that line.
"""

RETURN_TEXT = "<return>"
# As a pause's `until`: the moment when no other actor can go on.
IDLE = "<idle>"
# Likewise: when the process in `by` has stopped running Python, and when it's gone.
SHUTDOWN, EXIT = "<shutdown>", "<exit>"
ENDINGS = (SHUTDOWN, EXIT)
# A native thread has begun or named itself, been woken, woken another, sent, or received.
NATIVE_MOMENTS = ("start", "woken", "waking", "sent", "received")
ANY_MOMENT = "any"
UNNAMED = "native"  # ends the name of such a thread, until it gives itself one
STORE = -1  # among the moments of a line, whose calls count from 1

_SEPARATOR = "::"
_AFTER_CALL, _BEFORE_STORE = " <after call ", " <before store>"
_NATIVE = "<native "


def join(module: str, function: str, text: str) -> str:
    return _SEPARATOR.join((module, function, text))


def split(site: str) -> tuple[str, str, str]:
    """A label has no module and no text, and stands in the function's place."""
    parts = site.split(_SEPARATOR, 2)
    return (parts[0], parts[1], parts[2].strip()) if len(parts) == 3 else ("", site, "")


def moment(site: str, number: int) -> str:
    """Inside a line: when its `number`-th call has just returned, or for STORE, as it stores."""
    return site + _BEFORE_STORE if number == STORE else f"{site}{_AFTER_CALL}{number}>"


def without_moment(site: str) -> tuple[str, int]:
    """The inverse of `moment`, with 0 for a site that is no moment inside a line."""
    if site.endswith(_BEFORE_STORE):
        return site.removesuffix(_BEFORE_STORE), STORE
    line, found, number = site.removesuffix(">").rpartition(_AFTER_CALL)
    return (line, int(number)) if found and number.isdecimal() else (site, 0)


def native(moment: str, line: str = "") -> str:
    return f"{line} {_NATIVE}{moment}>".lstrip()


def split_native(site: str) -> tuple[str, str]:
    """The inverse of `native`. Any other site has no moment, and is its own line."""
    line, found, rest = site.rpartition(_NATIVE)
    is_native = found and rest[-1:] == ">" and rest[:-1] in (*NATIVE_MOMENTS, ANY_MOMENT)
    return (rest[:-1], line.rstrip()) if is_native else ("", site)
