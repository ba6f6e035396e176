"""How a site is spelled: `module::function::text`, or a `jitter` label by itself."""

RETURN_TEXT = "<return>"
# As a pause's `until`: the moment when no other actor can go on.
IDLE = "<idle>"
STORE = -1  # among the moments of a line, whose calls count from 1

_SEPARATOR = "::"
_AFTER_CALL, _BEFORE_STORE = " <after call ", " <before store>"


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
