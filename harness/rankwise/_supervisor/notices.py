"""What the supervisor tells the user about ranks that are still running."""

from collections.abc import Mapping, Sequence

from rankwise._diagnosis import words
from rankwise._diagnosis.text import printable
from rankwise._launch.process import Process
from rankwise._supervisor.probes import Round


def slow(
    name: str, seconds: float, active: Mapping[int, Process], rounds: Sequence[Round], likely: str
) -> str:
    latest = rounds[-2].snapshots if len(rounds) > 1 else {}
    running = {r for r in active if r not in latest or latest[r].busy} or set(active)
    return (
        f"SLOW [{seconds:.0f} s] {printable(name)}: "
        f"waiting for {words.ranks(running)} in phase {active[min(running)].status().phase}"
        + (f"; {printable(likely)}" if likely else "")
    )
