"""Faults that a test has planned: what they are, their text, and the record that one has fired."""

import ast
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from rankwise._events.layout import NodeLayout
from rankwise._events.wire import Record

# The points that a rank passes without the test's marking them.
COLLECTIVE, WRITE, FILE = "collective", "write", "file"
COMMUNICATIONS = (COLLECTIVE, "send", "recv")
BUILT_IN = (*COMMUNICATIONS, WRITE, FILE)
EACH = "each"
_TAKES = {  # what each kind needs one of, and what else it may be given
    "kill": (("rank", "node"), ()),
    "pause": (("rank", "node"), ("seconds",)),
    "slow": (("rank", "node"), ("seconds",)),
    "partition": (("nodes",), ("seconds",)),
    "heal": ((), ()),
}
_OF_THE_POINT = ("at", "nth", "path", "by", "attempt")
_EXAMPLE = 'kill(rank=1, at="collective", nth=3)'


def _is_whole(value: object, least: int = 0) -> bool:
    return type(value) is int and value >= least


def _literal(value: object) -> str:
    """Text gets double quotes, since a shell command puts single ones around it."""
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return repr(list(value) if isinstance(value, tuple) else value)


@dataclass(frozen=True, repr=False)
class PlannedFault(Record):
    """The fields are described in `rankwise.faults`. Bad ones raise ValueError."""

    kind: str
    rank: int | None = None
    node: int | None = None
    nodes: tuple[int, ...] | None = None
    at: str = COLLECTIVE
    nth: int | str = 1
    path: str | None = None
    seconds: float | None = None
    by: int | None = None
    attempt: int = 0

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ValueError(f"{self!r}: {problem}")

    def __repr__(self) -> str:
        arguments = (f"{name}={_literal(value)}" for name, value in self._given().items())
        return f"{self.kind}({', '.join(arguments)})"

    def _given(self) -> dict[str, Any]:
        values = ((each, getattr(self, each.name)) for each in fields(self)[1:])
        return {each.name: value for each, value in values if value != each.default}

    def _problem(self) -> str:
        if self.kind not in _TAKES:
            return f"there is no such fault: choose from {', '.join(_TAKES)}"
        given, (targets, more) = self._given(), _TAKES[self.kind]
        if extra := given.keys() - {*targets, *more, *_OF_THE_POINT}:
            return f"it takes no `{min(extra)}`"
        if targets and len(given.keys() & targets) != 1:
            return f"it needs {' or '.join(f'`{name}`' for name in targets)}, and only that"
        for name in given.keys() & {"rank", "node", "by", "attempt"}:
            if not _is_whole(given[name]):
                return f"`{name}` must be a whole number, 0 or more"
        if "nodes" in given and not (
            isinstance(self.nodes, tuple) and self.nodes and all(map(_is_whole, self.nodes))
        ):
            return "`nodes` must list the nodes to cut off, as in nodes=[1]"
        if not (isinstance(self.at, str) and self.at):
            return f"`at` must be the name of a step, or one of {', '.join(BUILT_IN)}"
        if not (_is_whole(self.nth, 1) or self.nth == EACH):
            return f"`nth` must be 1 or more, or {EACH!r}"
        if "path" in given and not (isinstance(self.path, str) and self.at in (WRITE, FILE)):
            return f"`path` is a pattern such as '*.pt', for at={WRITE!r} or at={FILE!r}"
        if "seconds" in given or self.kind == "slow":
            seconds: Any = self.seconds
            if not (type(seconds) in (int, float) and 0 < seconds < math.inf):
                return "`seconds` must be a positive number"
        return ""

    @property
    def whole_nodes(self) -> tuple[int, ...]:
        """The nodes that it happens to."""
        return self.nodes or (() if self.node is None else (self.node,))

    def misfit(self, layout: NodeLayout) -> str:
        """Why it cannot happen in such a world, if it cannot."""
        if any(rank is not None and rank >= layout.size for rank in (self.rank, self.by)):
            return f"there are only {layout.size} ranks"
        if self.kind in ("partition", "heal") and layout.nodes == 1:
            return "there is only one node: ask for more with nodes=N"
        if max(self.whole_nodes, default=0) >= layout.nodes:
            return f"there are only nodes 0 to {layout.nodes - 1}: ask for more with nodes=N"
        if len(set(self.nodes or ())) == layout.nodes:
            return "it leaves no node on the other side"
        return ""

    def targets(self, layout: NodeLayout) -> tuple[int, ...]:
        """The ranks that it happens to."""
        if self.rank is not None:
            return (self.rank,)
        return tuple(rank for node in self.whole_nodes for rank in layout.ranks_of(node))

    def trigger(self, layout: NodeLayout) -> int:
        """The rank whose points are counted."""
        return min(self.targets(layout), default=0) if self.by is None else self.by


def planned(kind: str, **arguments: Any) -> PlannedFault:
    if isinstance(arguments.get("nodes"), list | set | range):
        arguments["nodes"] = tuple(arguments["nodes"])
    if unknown := arguments.keys() - {each.name for each in fields(PlannedFault)[1:]}:
        raise ValueError(f"{kind} takes no `{min(unknown)}`")
    return PlannedFault(kind, **arguments)


def as_text(faults: Iterable[PlannedFault]) -> str:
    return ", ".join(map(repr, faults)) or "()"


def from_text(text: str) -> tuple[PlannedFault, ...]:
    """The calls that would make them, with commas between. Nothing is evaluated."""
    try:
        whole = ast.parse(text.strip(), mode="eval").body
        calls: list[Any] = whole.elts if isinstance(whole, ast.Tuple | ast.List) else [whole]
        if any(call.args for call in calls):
            raise SyntaxError
        given = [(c.func.id, {k.arg: ast.literal_eval(k.value) for k in c.keywords}) for c in calls]
        if any(None in arguments or "kind" in arguments for _, arguments in given):
            raise SyntaxError
    except (SyntaxError, AttributeError, ValueError, TypeError):
        raise ValueError(f"calls with keywords, such as {_EXAMPLE}") from None
    try:
        return tuple(planned(kind, **arguments) for kind, arguments in given)
    except ValueError as error:
        raise ValueError(f"faults that can happen, and not {error}") from None


@dataclass(frozen=True)
class Injected(Record):
    """The supervisor has carried out a fault."""

    fault: PlannedFault
    at: float
    text: str
    ranks: tuple[int, ...]  # those that it happened to
    lost: bool = False  # whether they will never run again
