"""Names what an access touches, for a report or a token."""

from pytest_raceprobe.model.trace import Access
from pytest_raceprobe.system import redaction


def shown_label(access: Access) -> str:
    """Most labels are words of the line. A path or a store's key may be made of the test's data."""
    kind = access.resource[0] if type(access.resource) is tuple and access.resource else None
    if kind == "store key":
        return redaction.literals(access.label)
    if kind not in ("path", "listing"):
        return access.label
    name = redaction.name(access.label)
    return "a file or folder" if name == redaction.HIDDEN else name
