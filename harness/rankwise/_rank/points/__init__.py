"""Points: the places in a rank where a delay or a planned fault can be made to happen.

`communication` and `files` find the points, and `visits` counts each visit to one. `actions` holds
the two things that can happen there. Nothing is hooked until a test arms an action, so a test with
neither a schedule nor a fault runs none of this code.
"""

import contextlib
from collections.abc import Iterator, Sequence

from rankwise._events.points import Delay
from rankwise._rank.member import Member
from rankwise._rank.points import communication, files
from rankwise._rank.points.actions import DelayAction, FaultAction
from rankwise._rank.points.visits import Visit, armed, reach

__tracebackhide__ = True


def step(name: str) -> None:
    reach(Visit(f"at the step {name!r}", name))


@contextlib.contextmanager
def delayed(member: Member, delays: Sequence[Delay], listing: bool) -> Iterator[None]:
    """Arm the delays. They stay armed after the block, for the rank's teardown and exit."""
    communication.follow_operations()
    communication.follow_calls()
    armed[DelayAction] = DelayAction(member, listing, delays)
    yield


@contextlib.contextmanager
def counted(member: Member, listing: bool = False) -> Iterator[None]:
    """Arm the planned faults of the rank's job, for the length of the block."""
    if FaultAction in armed:  # a hunt has armed them already, to list the points
        yield
        return
    communication.follow_operations()
    armed[FaultAction] = faults = FaultAction(member, listing)
    try:
        with files.followed() if faults.needs_files else contextlib.nullcontext():
            yield
    finally:
        del armed[FaultAction]
        faults.finish()
