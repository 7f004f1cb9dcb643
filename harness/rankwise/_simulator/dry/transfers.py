"""One call of NCCL in a dry run: its two buffers, and how their bytes pass through a meeting."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import torch

from rankwise._simulator.collectives.steps import NOTHING, Reducer, Step
from rankwise._simulator.core.native import calls
from rankwise._simulator.cuda_driver.communicators import ByteRange, NcclCommunicator
from rankwise._simulator.dry import values
from rankwise._simulator.dry.meetings import Meeting
from rankwise._simulator.dry.values import Truth

__tracebackhide__ = True

_NO_BYTES = ByteRange(0, 0)
# For each function: our name for it, and how many parts a member gives and takes. A part has the
# call's count of elements. "all" is one for each member, and "root" says that only the root does.
_SHAPES = {
    "AllReduce": ("all_reduce", "one", "one"),
    "Reduce": ("reduce", "one", "one root"),
    "ReduceScatter": ("reduce_scatter", "all", "one"),
    "AllGather": ("all_gather", "one", "all"),
    "Broadcast": ("broadcast", "one root", "one"),
    "Bcast": ("broadcast", "one root", "one"),
    "AlltoAll": ("all_to_all", "all", "all"),
    "Gather": ("gather", "one", "all root"),
    "Scatter": ("scatter", "all root", "one"),
    "Send": ("send", "one", ""),
    "Recv": ("recv", "", "one"),
}


@functools.lru_cache(maxsize=1024)
def _is_large(dtype: torch.dtype, count: int) -> bool:
    return values.is_large(torch.empty(count, dtype=dtype, device="meta"))


@dataclass(frozen=True)
class Transfer(Step):
    """`volume` is the size of one part."""

    member: int = 0
    members: int = 1
    given: ByteRange = _NO_BYTES
    taken: ByteRange = _NO_BYTES
    reducer: Reducer | None = None
    is_large: bool = False
    # The buffers' memory is looked up at once, since the host may free it before the call runs.
    source: memoryview = field(default_factory=lambda: NOTHING)
    target: memoryview = field(default_factory=lambda: NOTHING)

    @property
    def mark(self) -> int:
        """A message's is its size, so that the other side can name it."""
        return 1 + (zlib.crc32(self.signature.encode()) if self.signature else self.volume)

    def offer(self) -> tuple[Truth, memoryview]:
        truth = (
            Truth.ABSENT if self.is_large else Truth(calls().rankwise_truth_of_range(*self.given))
        )
        data = NOTHING if truth == Truth.ABSENT else self.source
        return truth, self.reducer.operand(data, self.members) if self.reducer else data

    @property
    def offset(self) -> int:
        """Where this member's bytes go among those of all."""
        return 0 if self.name in ("broadcast", "scatter", "send") else self.member * self.given.size

    def attend(self, meeting: Meeting) -> None:
        meeting.attend(self.mark, *self.offer(), self.offset, self.reduce)

    def reduce(self, meeting: Meeting, start: int = 0) -> None:
        if self.reducer and (size := self.given.size):
            offsets = range(start, start + self.members * size, size)
            parts = [bytearray(meeting.read(size, offset)) for offset in offsets]
            meeting.write(self.reducer.result(parts), start)

    def leave(self, meeting: Meeting) -> None:
        self.take(cast(Truth, meeting.outcome()), meeting.read)

    def take(self, truth: Truth, read: Callable[[int, int], bytes]) -> None:
        """`read` takes a size and an offset in all that was given, or in its reduction."""
        target, part = self.target, self.volume
        if target and truth != Truth.ABSENT:
            if self.name == "all_to_all":
                starts = range(self.member * part, self.members * len(target), len(target))
                target[:] = b"".join(read(part, start) for start in starts)
            else:
                is_share = self.name in ("reduce_scatter", "scatter")
                target[:] = read(len(target), self.member * part if is_share else 0)
        # The root of a broadcast may keep its own bytes, and they stay as true as they were.
        if not (self.name == "broadcast" and self.taken == self.given):
            calls().rankwise_set_truth_of_range(*self.taken, truth)


def describe(
    function: str,
    among: NcclCommunicator,
    spans: list[ByteRange],
    dtype: torch.dtype,
    more: list[Reducer | int],
) -> tuple[Step, list[ByteRange], list[ByteRange]]:
    """The call's step, and what it reads and writes. `spans` have one part each."""
    name, gives, takes = _SHAPES[function]
    member, members = among.rank, len(among.members)
    reducer = next((each for each in more if isinstance(each, Reducer)), None)
    root = next((each for each in more if isinstance(each, int)), None)
    part = spans[0].size

    def buffer(span: ByteRange, parts: str) -> ByteRange:
        if not parts or ("root" in parts and root != member):
            return _NO_BYTES
        return ByteRange(span.address, part * (members if "all" in parts else 1))

    given, taken = buffer(spans[0], gives), buffer(spans[-1], takes)
    count = part // dtype.itemsize * (members if "all" in gives + takes else 1)
    facts = member, members, given, taken, reducer, _is_large(dtype, count)
    step = Transfer(
        name, dict, {}, lambda _: None, part, root, *facts, given.memory(), taken.memory()
    )
    before, after = given.address - taken.address, sum(taken) - sum(given)
    if name in ("all_gather", "broadcast", "gather") and given.size and min(before, after) >= 0:
        # In place, the rank's own part is only read.
        return step, [given], [ByteRange(taken.address, before), ByteRange(sum(given), after)]
    return step, [given], [taken]
