"""Tells whether a rank's own communication may have combined some tensors with other ranks'.

A program may reduce its gradients or average its parameters by hand, in any way at all. It may also
just log its loss. The two differ in how much is exchanged, and in what becomes of the tensors.
"""

import math
from collections.abc import Callable, Sequence

import torch

from rankwise._oplog import operation_log
from rankwise._oplog.operation_log import GroupLog
from rankwise._oplog.signatures import Signature
from rankwise._rank.hazards import contents

Tensors = Sequence[torch.Tensor]

_FORWARD = ("_wrapped_call_impl", "forward")


def _numbers(signature: Signature) -> float:
    """How many numbers a call can carry. Objects travel as bytes, several to a number."""
    shares = (*signature.sends, *signature.recvs)
    counts = (count / 4 if dtype == "uint8" else count for dtype, count in shares)
    return max(counts, default=math.inf)


def state_of(tensors: Tensors) -> list[tuple[int, int, int]] | None:
    """Each tensor's address, version and checksum. Only the last shows a write through `.data`."""
    state = []
    with contents.unobserved():
        for tensor in tensors:
            if (checksum := contents.checksum(tensor)) is None:
                return None
            state.append((tensor.data_ptr(), tensor._version, checksum))
    return state


class Traffic:
    """What the rank exchanges from now until `close`."""

    def __init__(self, tensors: Callable[[], Tensors], in_backward: bool) -> None:
        """`in_backward` says whether a call from inside a backward pass may carry these tensors."""
        self._tensors, self._in_backward = tensors, in_backward
        self._numbers = 0.0
        self._compressed = False  # whether some call had room for more than one number
        self._before: list[tuple[int, int, int]] | None = None
        operation_log.on_issue.add(self._count)

    def _count(self, _: GroupLog, signature: Signature) -> None:
        if signature.name.endswith("barrier"):
            return
        if signature.name == "broadcast" and signature.site.via in _FORWARD:
            return  # DDP's own, of its buffers or of the order of its buckets
        if torch._C._current_graph_task_id() >= 0:
            self._numbers += math.inf if self._in_backward else 0
            return
        numbers = _numbers(signature)
        self._numbers += numbers
        if numbers != 1 and not self._compressed:
            self._compressed, self._before = True, state_of(self._tensors())

    def may_have_carried(self, tensors: Tensors) -> bool:
        if self._numbers >= sum(tensor.numel() for tensor in tensors):
            return True
        # Fewer numbers may be a compressed form, but then the tensors must have been written since.
        return self._compressed and not self.left_alone()

    def left_alone(self) -> bool:
        """Whether there was an exchange, and the tensors are still exactly as they were before."""
        return bool(self._before) and self._before == state_of(self._tensors())

    def close(self) -> None:
        operation_log.on_issue.discard(self._count)
