"""A schedule, as a bundle stores it: which ranks are late, where, and by how much."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any

from rankwise._diagnosis import words
from rankwise._events.points import Delay, Point

VERSION = 1
_LONGEST = 10_000.0  # milliseconds; far more than a hunt ever asks for


def describe(delays: Iterable[Delay]) -> str:
    """Such as "rank 0 is late after the barrier at test_x.py:12"."""
    late: dict[str, list[int]] = {}
    for delay in delays:
        late.setdefault(delay.point.place, []).append(delay.point.rank)
    return " and ".join(
        f"{words.ranks(ranks)} {'is' if len(ranks) == 1 else 'are'} late {place}"
        for place, ranks in late.items()
    )


def short_name(test: str) -> str:
    """A test's id without its folders, which differ where a bundle is unpacked."""
    path, separator, inside = test.partition("::")
    return os.path.basename(path) + separator + inside


@dataclass(frozen=True)
class Schedule:
    test: str  # by its short name
    delays: tuple[Delay, ...]

    def to_json(self) -> str:
        delays = [{**asdict(delay.point), "ms": delay.ms} for delay in self.delays]
        return json.dumps({"version": VERSION, "test": self.test, "delays": delays})

    @classmethod
    def from_json(cls, text: str) -> "Schedule":
        """Raises ValueError, with what is wrong."""
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON ({error})") from None
        version = value.get("version") if isinstance(value, dict) else None
        if version != VERSION:
            raise ValueError(f"its version is {version!r}, and this rankwise reads {VERSION}")
        if not (isinstance(value.get("test"), str) and isinstance(value.get("delays"), list)):
            raise ValueError('it needs a "test" and a list of "delays"')
        return cls(value["test"], tuple(map(_delay, value["delays"])))


def _delay(value: Any) -> Delay:
    try:
        point = Point(**{name: part for name, part in value.items() if name != "ms"})
        typed = all(type(getattr(point, field.name)) is field.type for field in fields(Point))
        if typed and 0 <= value["ms"] <= _LONGEST:
            return Delay(point, value["ms"])
    except (AttributeError, KeyError, TypeError):
        pass
    raise ValueError(f"{json.dumps(value)[:200]} is not a delay of 0 to {_LONGEST:,.0f} ms")
