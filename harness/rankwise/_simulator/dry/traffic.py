"""Counts the bytes that NCCL would move, within nodes and between them.

A collective is taken to run on one ring through the members, in their order. All else goes straight
from the sender to the receiver.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from rankwise._simulator.collectives.steps import Step

ranks_per_node = 1
# By a group's ranks, and by whether the bytes leave their node: what this rank has sent.
sent: Counter[tuple[tuple[int, ...], bool]] = Counter()


def _sends(step: Step, member: int, members: int) -> list[tuple[int, float]]:
    """To which members this one sends how many parts."""
    following, others = (member + 1) % members, (m for m in range(members) if m != member)
    match step.name:
        case "all_reduce":
            return [(following, 2 * (members - 1) / members)]
        case "all_gather" | "reduce_scatter":
            return [(following, members - 1)]
        case "broadcast":
            return [(following, following != step.root)]
        case "reduce":
            return [(following, member != step.root)]
        case "send" | "gather":
            return [(step.root or 0, step.root != member)]
        case "all_to_all":
            return [(each, 1) for each in others]
        case "scatter":
            return [(each, 1) for each in others] if member == step.root else []
    return []


def count(ranks: Sequence[int], member: int, steps: Iterable[Step]) -> None:
    node, leaving = ranks[member] // ranks_per_node, Counter[bool]()
    for step in steps:
        for peer, parts in _sends(step, member, len(ranks)):
            leaving[ranks[peer] // ranks_per_node != node] += round(parts * step.volume)
    for leaves, size in leaving.items():
        sent[tuple(ranks), leaves] += size
