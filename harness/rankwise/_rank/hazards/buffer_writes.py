"""Notices a tensor that is written between an operation's issue and the wait for it.

Autograd's version counter shows a write whenever it comes, so the finding is the same on every run.
Views of one buffer share a counter, and NumPy and `.data` go round it. A tensor that the operation
only reads therefore has its contents compared too, which also tells a write of the same values.
The contents of an output change anyway, so `early_uses` watches a CPU output, for reads as well.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.distributed.distributed_c10d import _world

from rankwise._oplog import operation_log
from rankwise._oplog.operation_log import GroupLog
from rankwise._oplog.signatures import Signature
from rankwise._rank import frames
from rankwise._rank.hazards import contents
from rankwise._rank.hazards.early_uses import Outputs
from rankwise._rank.hazards.traffic import Tensors
from rankwise._rank.tracing import accesses
from rankwise._rank.tracing.accesses import Access

_MOST_WATCHED = 1024  # operations; more are outstanding only if nobody waits for them
_GATHERS = ("all_gather", "gather")
_CONCURRENT = ("gloo", "mpi", "ucc")  # their operations may complete in any order


class _Contents:
    """What a CPU tensor held when it was lent. This does not keep its memory alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage, self._size = weakref.ref(storage), storage.nbytes()
        self._dtype = tensor.dtype
        self._place = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._checksum = self._sum()

    def _sum(self) -> int | None:
        if (storage := self._storage()) is None or storage.nbytes() != self._size:
            return None
        view = torch.empty(0, dtype=self._dtype, device="cpu").set_(storage, *self._place)
        return contents.checksum(view)

    def has_changed(self) -> bool:
        return self._sum() not in (self._checksum, None)


@dataclass(eq=False)
class _Lent:
    """The tensors that one outstanding operation has borrowed, and their state when it began."""

    signature: Signature
    versions: dict[torch.Tensor, int]
    compared: set[torch.Tensor]  # those counters whose tensors are among `inputs`
    inputs: list[_Contents]
    gathered: list[torch.Tensor]
    functional: bool
    outputs: Outputs
    excused: bool = False  # a write from here on proves nothing
    overtaken: bool = False  # a later call may have completed it, though nothing promises that

    def check(self) -> bool:
        """Report a write, and say whether it mattered."""
        with contents.unobserved():
            written = {each for each, then in self.versions.items() if each._version != then}
            changed = any(each.has_changed() for each in self.inputs)
        matters = changed or bool(written - self.compared)
        if matters or written:
            self.report(doubtful=not matters)
        return matters

    def is_entered(self) -> bool:
        """False before the backend has accepted the call, and once the test has waited."""
        return self.inspect in operation_log.inspections.copy().values()

    def stop_watching_outputs(self) -> None:
        if accesses.watchers.pop(id(self), None) and not accesses.watchers:
            accesses.lift()

    def on_access(self, access: Access) -> None:
        if self.outputs.are_freed():  # nobody may ever wait, and the watch slows the test down
            accesses.watchers.pop(id(self), None)
        if (verdict := self.outputs.judge(access)) == "apart" or not self.is_entered():
            return
        signature, doubtful = self.signature, verdict == "doubtful" or self.overtaken
        if access.writes:
            self.report(doubtful)
            return
        doubtful = doubtful or _may_stay_as_it_is(signature)
        where = frames.site().line or signature.site.line
        text = (
            f"reads a tensor at {where} ({access.name}) while its {signature.name} at "
            f"{signature.site.line} may still be writing to it: call wait() on the work first"
        )
        operation_log.hazard("before-wait", text, where, doubtful or self._is_excused())

    def inspect(self) -> None:
        self.stop_watching_outputs()
        self.check()
        if self.gathered:
            with contents.unobserved():
                _count_as_written(self.gathered)

    def report(self, doubtful: bool) -> None:
        signature = self.signature
        where = signature.site.line
        text = f"writes to a tensor while its {signature.name} at {where} is still outstanding"
        operation_log.hazard("buffer-written", text, where, doubtful or self._is_excused())

    def _is_excused(self) -> bool:
        signature = self.signature
        # After an error, the test has good reason to abandon the rest of the group's work.
        abandoned = any(group.name == signature.group for group in operation_log.alerted.copy())
        return self.excused or abandoned or len(signature.ranks) == 1


# An operation is in these until its inspection has been run and dropped.
_watched: weakref.WeakValueDictionary[int, _Lent] = weakref.WeakValueDictionary()
_receiving: weakref.WeakValueDictionary[tuple[torch.device, int], _Lent]
_receiving = weakref.WeakValueDictionary()


def _outstanding() -> list[_Lent]:
    return [each for ref in _watched.valuerefs() if (each := ref())]


def _on_issue(_: GroupLog, later: Signature) -> None:
    """Checks and then excuses the operations that a later call is ordered after.

    A barrier comes after its group's earlier collectives, and on a device every call does. A wait
    for that call is as good as a wait for them, so from here on a write proves nothing.
    """
    if not _watched:
        operation_log.on_issue.discard(_on_issue)
    fence = later.name.endswith("barrier")
    if later.backend == "gloo" and not fence:
        return
    for lent in [each for each in _outstanding() if not each.excused]:
        earlier = lent.signature
        # A call is watched before it is issued, so it meets itself here, with no inspection yet.
        same = (earlier.group, earlier.backend) == (later.group, later.backend)
        if not same or not lent.is_entered():
            continue
        collectives = earlier.kind == later.kind == "collective"
        lent.overtaken |= fence or collectives
        if (collectives and later.name == "barrier") or earlier.backend not in _CONCURRENT:
            lent.stop_watching_outputs()
            lent.excused = not lent.check()


def _count_as_written(gathered: Tensors) -> None:
    """Bumps the versions of a gather's outputs for autograd, without blaming the test for it."""
    before = [(w.versions, each, each._version) for w in _outstanding() for each in w.versions]
    torch.autograd.graph.increment_version(gathered)
    for versions, counter, version in before:
        versions[counter] += counter._version - version


def _counter(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor with the same version counter, which does not keep the memory alive."""
    alias = tensor.detach()
    alias.data = alias.new_empty(0)
    return alias


def _is_watchable(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.numel() > 0


def _has_own_counter(tensor: torch.Tensor) -> bool:
    return not tensor.is_inference() and tensor.nbytes == tensor.untyped_storage().nbytes()


def _span(tensor: torch.Tensor) -> range:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)


def _comparable(reads: Tensors, writes: Tensors) -> list[torch.Tensor]:
    """The CPU inputs that the operation itself leaves alone."""
    inputs = [each for each in reads if each.is_cpu and contents.on_host(each) is not None]
    outputs = [_span(each) for each in writes] if inputs else []
    return [
        tensor
        for tensor, span in zip(inputs, map(_span, inputs), strict=True)
        if all(span.stop <= each.start or each.stop <= span.start for each in outputs)
    ]


def watch(signature: Signature, reads: Tensors, writes: Tensors) -> Callable[[], None] | None:
    if signature.site.via == "send":  # it waits at once
        return None
    while len(operation_log.inspections) >= _MOST_WATCHED:
        operation_log.inspections.pop(min(operation_log.inspections), bool)()
    if signature.name == "broadcast" and signature.peer == _own_rank():
        reads, writes = (*reads, *writes), ()
    with contents.unobserved():
        reads, writes = ([t for t in each if _is_watchable(t)] for each in (reads, writes))
        counters = {id(t): _counter(t) for t in (*reads, *writes) if _has_own_counter(t)}
        inputs = _comparable(reads, writes)
        inputs_on_cpu, outputs = (list(filter(accesses.is_plain, each)) for each in (reads, writes))
        gathers = signature.name in _GATHERS
        watched = _Lent(
            signature,
            {each: each._version for each in counters.values()},
            {counters[id(each)] for each in inputs if id(each) in counters},
            [_Contents(each) for each in inputs],
            [_counter(tensor) for tensor in writes if gathers and not tensor.is_inference()],
            frames.in_functional_collective(),
            Outputs(signature, inputs_on_cpu, outputs),
        )
        targets = [(t.device, t.data_ptr()) for t in writes] if signature.name == "recv" else []
    for target in targets:
        if (earlier := _receiving.get(target)) and earlier.signature.peer != signature.peer:
            earlier.report(doubtful=False)
    _receiving.update(dict.fromkeys(targets, watched))
    _watched[id(watched)] = watched
    operation_log.on_issue.add(_on_issue)
    if outputs and not signature.site.via.startswith("recv"):  # a blocking recv waits at once
        accesses.watchers[id(watched)] = watched
        if signature.backend == "mpi":  # ours is not traced, so nothing else would do this
            accesses.settle()
    return watched.inspect


def _own_rank() -> int | None:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else None


def _may_stay_as_it_is(signature: Signature) -> bool:
    """Whether this rank's part in an in-place collective may be only to give its tensor."""
    if signature.name == "reduce":  # gloo uses the tensor as scratch space; a device does not
        return signature.peer != _own_rank()
    # A group that was made by hand numbers its ranks its own way, so this one may be the root.
    return signature.name == "broadcast" and signature.group not in _world.pg_names.values()


def end_test() -> None:
    for lent in _outstanding():
        lent.excused |= lent.functional  # any use of its result would have waited
    for serial in list(operation_log.inspections):
        operation_log.inspections.pop(serial, bool)()
    accesses.watchers.clear()
    accesses.lift()
