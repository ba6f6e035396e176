"""The replay token: a schedule as one word that a user can paste."""

import base64
import json
import math
import re
import zlib
from dataclasses import asdict, dataclass

from pytest_raceprobe import values
from pytest_raceprobe.errors import UsageError
from pytest_raceprobe.model.pause import Pause, pause_list

_PREFIX = "rp1."
_LARGEST_TOKEN = 200_000


@dataclass(frozen=True)
class Token:
    """All that a replay needs beyond the test itself."""

    test: str
    pauses: tuple[Pause, ...] = ()
    switch_interval: float | None = None
    one_cpu: bool = False
    timeout: float | None = None  # a replay of a hang has no passing trial to learn one from
    isolate: bool = False

    def encode(self) -> str:
        data = {name: value for name, value in asdict(self).items() if value}
        data["pauses"] = [pause.given() for pause in self.pauses]
        packed = zlib.compress(json.dumps(data, separators=(",", ":")).encode(), 9)
        return _PREFIX + base64.urlsafe_b64encode(packed).decode().rstrip("=")

    @classmethod
    def decode(cls, text: str) -> "Token":
        text = "".join(text.split())  # a terminal or a CI log may have wrapped it
        if not text.startswith(_PREFIX):
            is_newer = re.match(r"rp[1-9]\d*\.", text) is not None
            raise UsageError(
                "this replay token is from a newer pytest-raceprobe: upgrade it"
                if is_newer
                else f"{text[:40]!r} isn't a replay token: one starts with {_PREFIX!r}"
            )
        try:
            body = text.removeprefix(_PREFIX)
            packed = base64.b64decode(body + "=" * (-len(body) % 4), b"-_", validate=True)
            inflater = zlib.decompressobj()
            data = json.loads(inflater.decompress(packed, _LARGEST_TOKEN))
            if not inflater.eof or inflater.unused_data:
                raise ValueError("no checksum at its end")
            token = cls(**{**data, "pauses": pause_list([Pause(**one) for one in data["pauses"]])})
            token._check()
        except (
            *(ValueError, TypeError, KeyError, RecursionError),
            *(zlib.error, UsageError, values.BadValue),
        ):
            raise UsageError(
                "this replay token is cut short or damaged: copy the whole of it again"
            ) from None
        return token

    def _check(self) -> None:
        times = [time for time in (self.switch_interval, self.timeout) if time is not None]
        if not (
            isinstance(self.test, str)
            and all(type(time) in (int, float) and 0 < time < math.inf for time in times)
            and isinstance(self.one_cpu, bool)
            and isinstance(self.isolate, bool)
        ):
            raise ValueError("a field of the wrong type")
