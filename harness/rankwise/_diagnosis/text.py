"""A failure as text: the cause first, then the evidence, the fallout, and how to run it again."""

import re
import textwrap
from collections.abc import Mapping, Sequence

from rankwise._diagnosis import blame, words
from rankwise._diagnosis.verdict import Cause, Verdict
from rankwise._events.findings import CURES, CheckFinding
from rankwise._events.layout import NodeLayout
from rankwise._events.wire import Record
from rankwise._oplog.operation_log import UNCHECKED

_MOST_CAUSES = 12
_MOST_NODES = 8  # that are listed one by one
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Escape what a terminal would obey, or what XML and UTF-8 cannot hold."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def _shown(cause: Cause) -> str:
    for problem in (each.problem for each in cause.symptoms if each.rank == cause.ranks[0]):
        if problem and problem.shown and problem.traceback in cause.detail:
            return cause.detail.replace(problem.traceback, problem.shown)
    return cause.detail


def _nodes(layout: NodeLayout) -> str:
    nodes, kind = range(layout.nodes), "Hosts" if layout.hosts else "Simulated nodes"
    each = [f"{layout.name_of(n)} has {words.ranks(layout.ranks_of(n))}" for n in nodes]
    if len(each) > _MOST_NODES and not layout.hosts:
        return f"{kind}: {each[0]}, and so on, until {each[-1]}"
    return textwrap.fill(f"{kind}: {'; '.join(each)}", 100, subsequent_indent="    ")


def failure(
    verdict: Verdict,
    rerun: str,
    logs: Mapping[int, str],
    layout: NodeLayout | None = None,
    injected: Sequence[str] = (),
) -> str:
    """`logs` holds the path of each log that has more than is shown. `rerun` may be empty."""
    blocks = []
    for cause in verdict.causes[:_MOST_CAUSES]:
        blocks += [cause.summary, textwrap.indent(_shown(cause).rstrip(), "    ")]
    if more := verdict.causes[_MOST_CAUSES:]:
        blocks.append("\n".join(cause.summary for cause in more[:200]))
    if verdict.fallout:
        blocks.append("\n".join(["Fallout:", *(f"    {line}" for line in verdict.fallout)]))
    if verdict.hazards:
        blocks.append("\n".join(["Hazards:", *(f"    {hazard(each)}" for each in verdict.hazards)]))
    if injected:
        blocks.append("\n".join(["Planned faults:", *(f"    {line}" for line in injected)]))
    if layout and layout.nodes > 1:
        blocks.append(_nodes(layout))
    if verdict.outcome == "failed":
        blocks.append(verdict.reason)
    ending = [f"Whole log of rank {rank}: {path}" for rank, path in sorted(logs.items())]
    blocks.append("\n".join([*ending, f"Rerun: {rerun}"] if rerun else ending))
    return printable("\n\n".join(filter(None, blocks)))


def hazard(found: CheckFinding) -> str:
    what = f"{found.name} at {found.where}" if found.where else found.name
    return printable(f"{what}: {blame.sentence(found)}. {CURES[found.name]}".rstrip())


def unchecked(events: Sequence[Record]) -> list[str]:
    """A line for each thing that the checks could not see."""
    found = (f for f in blame.findings(events) if f.name == UNCHECKED)
    return [printable(blame.sentence(f) + (f" ({f.where})" if f.where else "")) for f in found]


def leak(verdict: Verdict) -> str:
    remedy = "restored" if verdict.reusable else "ranks replaced"
    return printable(f"{'; '.join(verdict.leaks)}; {remedy}")
