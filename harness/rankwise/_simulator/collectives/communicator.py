"""Runs a communicator's operations one at a time, in the order of their issue, on a thread."""

import _thread
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from rankwise._events.waits import Operation, describe
from rankwise._simulator.collectives import links, probing
from rankwise._simulator.collectives.links import Frame, PipeLink
from rankwise._simulator.collectives.meeting import peer_gone, timed_out
from rankwise._simulator.collectives.rules import Rules
from rankwise._simulator.collectives.steps import Step

__tracebackhide__ = True


@dataclass(eq=False)
class Batch:
    """Steps that make progress together, as between ncclGroupStart and ncclGroupEnd."""

    steps: list[tuple[Step, Operation]]
    limit: float  # seconds
    screened: list[torch.Tensor] = field(default_factory=list)  # none may hold a NaN
    issued: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    done: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None


class DeviceCommunicator:
    def __init__(self, rules: Rules, members: dict[int, PipeLink], device: torch.device) -> None:
        self.device = device
        self.stream = torch.Stream(device)
        self.error: Exception | None = None  # once set, every operation fails with it
        self.timed_out = False
        self._rules, self._links = rules, members
        self._queue: deque[Batch] = deque()
        self._changed = threading.Condition()
        self._running = self._closing = False
        self._stalled_in: Operation | None = None

    def submit(self, batch: Batch) -> None:
        with self._changed:
            if self.error or self._closing:
                raise self._aborted()
            self._queue.append(batch)
            self._changed.notify()
            if not self._running:
                self._running = True
                # Not a threading.Thread, so that a test which counts its threads does not see it.
                _thread.start_new_thread(self._work, ())

    def finish(self, batch: Batch, timeout: float | None = None) -> None:
        """Wait until it is over, for better or worse. `timeout` counts from its issue."""
        if batch.done.is_set():
            return
        own = replace(batch.steps[0][1], lacks=())
        with probing.blocked() as declare:
            declare(own)
            while not batch.done.wait(probing.TICK):
                operation = self._stalled_in or own
                declare(replace(operation, timeout=timeout) if timeout else operation)
                if timeout and (waited := time.monotonic() - batch.issued) > timeout:
                    error = timed_out(self._rules, operation, waited)
                    if not self._rules.is_nccl:  # which leaves the operation under way
                        raise error
                    self.timed_out = True
                    self.abort(error)

    def drain(self) -> None:
        for batch in list(self._queue):
            self.finish(batch)

    def connected(self) -> None:
        for link in self._links.values():
            link.withdraw_offer()

    def abort(self, error: Exception | None = None) -> None:
        with self._changed:
            self.error = self.error or error or self._aborted()
            self.close()

    def close(self) -> None:
        """Take no more operations, and disconnect once those in the queue have run."""
        with self._changed:
            self._closing = True
            self._changed.notify()
            if not self._running:
                self._disconnect()

    def _aborted(self) -> Exception:
        reason = f" Original reason for failure was: {self.error}" if self.error else ""
        return dist.DistBackendError(f"{self._rules.label} communicator was aborted.{reason}")

    def _disconnect(self) -> None:
        for link in self._links.values():
            link.close()

    def _work(self) -> None:
        with torch.inference_mode():
            while batch := self._next():
                try:
                    self._exchange(batch)
                except Exception as error:
                    batch.error = error.with_traceback(None)
                    self.abort(error)
                    self._disconnect()
                batch.ended = time.monotonic()
                self._stalled_in = None
                # Drop the tensors first: the waiter may be about to end the interpreter.
                batch.screened = []
                batch.steps = [(_SPENT, operation) for _, operation in batch.steps]
                self._queue.popleft()
                batch.done.set()
        probing.show_worker()

    def _next(self) -> Batch | None:
        with self._changed:
            while not self._queue and not self._closing:
                probing.show_worker(resting=True)
                self._changed.wait()
            probing.show_worker()
            if self._queue:
                return self._queue[0]
            self._disconnect()
            self._running = False
            return None

    def _exchange(self, batch: Batch) -> None:
        if self.error:
            raise self.error
        if any(tensor.isnan().any() for tensor in batch.screened):
            raise dist.DistBackendError(
                f"device-side assert triggered: an input of {describe(batch.steps[0][1])} holds a "
                f"NaN, and {self._rules.nan_check_variable} is on"
            )
        sent = [self._send(step) for step, _ in batch.steps]
        for link in self._links.values():
            link.write()
        while not self._is_through(batch):
            self._idle(batch)
        answers = [
            {member: self._links[member].take(step.answer) for member in step.expects}
            for step, _ in batch.steps
        ]
        for (step, operation), frames, sizes in zip(batch.steps, answers, sent, strict=True):
            self._agree(batch, step, operation, frames)
            _check_sizes(self._rules, step, operation, frames, sizes)
        for (step, _), frames in zip(batch.steps, answers, strict=True):
            step.deliver({member: frame.data for member, frame in frames.items()})

    def _send(self, step: Step) -> dict[int, int]:
        parts = step.send()
        for member, data in parts.items():
            self._links[member].put(Frame(step.kind, step.signature, step.expects[member], data))
        return {member: len(data) for member, data in parts.items()}

    def _is_through(self, batch: Batch) -> bool:
        """Also notes the first step that some member has not begun to answer."""
        through, stalled_in = True, None
        for step, operation, turns in _turns(batch.steps):
            absent = []
            for member, turn in turns.items():
                link = self._links[member]
                if link.outbox or len(link.inbox[step.answer]) < turn:
                    through = False
                    if link.ended:
                        raise peer_gone(self._rules, operation, member)
                if link.begun[step.answer] < turn:
                    absent.append(operation.group.ranks[member])
            if absent and stalled_in is None:
                stalled_in = replace(operation, lacks=tuple(absent))
        self._stalled_in = stalled_in
        return through

    def _idle(self, batch: Batch) -> None:
        stalled_in = self._stalled_in
        probing.show_worker(stalled_in, resting=stalled_in is not None and len(self._queue) == 1)
        links.pump(self._links.values(), probing.TICK)
        if self.error:
            raise self.error
        if stalled_in and (waited := time.monotonic() - batch.issued) > batch.limit:
            self.timed_out = True
            raise timed_out(self._rules, stalled_in, waited)

    def _agree(
        self, batch: Batch, step: Step, operation: Operation, frames: dict[int, Frame]
    ) -> None:
        """Ranks in different collectives hang, which leaves the diagnosis to find the odd one."""
        rivals = [member for member, frame in frames.items() if frame.signature != step.signature]
        if not rivals:
            return
        ranks = tuple(operation.group.ranks[member] for member in rivals)
        self._stalled_in = replace(operation, lacks=ranks)
        while not (gone := [member for member in rivals if self._links[member].ended]):
            self._idle(batch)
        raise peer_gone(self._rules, operation, gone[0])


_SPENT = Step("", dict, {}, lambda _: None)


def _turns(
    steps: Sequence[tuple[Step, Operation]],
) -> Iterator[tuple[Step, Operation, dict[int, int]]]:
    """For each step, how many frames from each member must have come for it to have its own."""
    counts: Counter[tuple[int, str]] = Counter()
    for step, operation in steps:
        counts.update((member, step.answer) for member in step.expects)
        yield step, operation, {member: counts[member, step.answer] for member in step.expects}


def _check_sizes(
    rules: Rules, step: Step, operation: Operation, frames: dict[int, Frame], sent: dict[int, int]
) -> None:
    for member, frame in frames.items():
        peer = f"rank {operation.group.ranks[member]}"
        if len(frame.data) != step.expects[member]:
            fault = (
                f"{peer} sends {len(frame.data)} bytes where {step.expects[member]} are expected"
            )
        elif frame.expects != sent[member]:
            fault = f"{peer} expects {frame.expects} bytes where {sent[member]} are sent"
        else:
            continue
        raise dist.DistBackendError(
            f"{rules.label} error, invalid usage in {describe(operation)}: {fault}. "
            "Real devices would hang, or go on with wrong data"
        )
