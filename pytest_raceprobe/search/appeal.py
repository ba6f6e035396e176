"""How likely a line is to stand in a race's window, going by its text and the lines above it."""

import re

from pytest_raceprobe.agent.source import FOCUS, LIBRARY, RETURN, line_text
from pytest_raceprobe.diagnose.evidence import Function
from pytest_raceprobe.plan import Place

# Words for what actors share: locks, queues, files, processes and process groups.
_MEETING = re.compile(
    r"lock|acquire|release|wait|notify|\.set\(|\.clear\(|\.put|\.get\(|\.pop|\.append|\.remove"
    r"|open\(|write|read|close|flush|rename|replace|unlink|exists|mkdir|makedirs|save|load"
    r"|send|recv|barrier|all_|broadcast|gather|scatter|rpc|shutdown|kill|signal|poll",
    re.IGNORECASE,
)
_STORE = re.compile(r"(?:del )?(\w+(?:\.\w+)+|[\w.]+(?=\[))(?:\[.*\])?(?: *[-+|]?= |$)")
_CHECK = re.compile(r"(if|elif|while|for) ")
_OBJECT = re.compile(r"\b(?:self\.)?[A-Za-z_]\w{2,}\b")
_NOT_OBJECTS = frozenset(("self", "not", "and", "for", "while", "elif", "None", "len", "range"))
_LOCKING = re.compile(r"acquire|release", re.IGNORECASE)
_LINES_BACK = 12
# A pause inside these does little that one at the caller's line doesn't.
_PLUMBING = (
    "threading",
    "contextlib",
    "selectors",
    "enum",
    "typing",
    "abc",
    "pathlib",
    "posixpath",
)


def appeal(place: Place, function: Function) -> float:
    score = 3.0 if function.kind == FOCUS else 1.0
    is_plumbing = place.module.partition(".")[0] in _PLUMBING or _LOCKING.search(place.function)
    if function.kind == LIBRARY and is_plumbing:
        score /= 8
    if place.function.endswith("__init__"):
        score /= 4  # nobody else has the object yet
    if place.line == RETURN:
        return score * (1 if _MEETING.search(place.function) else 0.4)
    text = function.text(place)
    above = [line_text(function.file, line) for line in function.lines if line < place.line]
    checks = [line for line in above[-_LINES_BACK:] if _CHECK.match(line)]
    store = _STORE.match(text)
    if store or _MEETING.search(text):
        score *= 2
    if above and _MEETING.search(above[-1]):
        score *= 1.5
    # To check and then act is the commonest race of all.
    if store and any(store[1] in check for check in checks):
        score *= 6
    elif checks and (set(_OBJECT.findall(text)) - _NOT_OBJECTS) & set(_OBJECT.findall(checks[-1])):
        score *= 3
    return score
