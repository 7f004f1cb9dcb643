"""Judges a use of a CPU tensor that an outstanding operation writes: a read, or another write.

The use is a finding whether or not the backend has finished by then, so it is found on every run.
"""

import re
import weakref
from typing import Literal, NamedTuple

import torch

from rankwise._oplog.signatures import Signature
from rankwise._rank.hazards.traffic import Tensors
from rankwise._rank.tracing.accesses import Access

# Given a larger buffer, these may touch only its other parts, or copy a part that is never used.
_SELECTING = re.compile("index|masked_|scatter|gather|take|put|embedding|where|copy|clone|^to$")


class _Extent(NamedTuple):
    """A tensor's bytes within its storage, as the arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_Extent":
        size = tensor.itemsize
        strides = (each * size for each in tensor.stride())
        return cls((*tensor.shape, size), (*strides, 1), int(tensor.storage_offset()) * size)

    @property
    def stop(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.start + 1 + sum((length - 1) * stride for length, stride in steps)


class Outputs:
    """The memory that one operation writes. This does not keep it alive."""

    def __init__(self, signature: Signature, reads: Tensors, writes: Tensors) -> None:
        self._group = signature.group
        self._places: weakref.WeakKeyDictionary[torch.UntypedStorage, list[tuple[_Extent, bool]]]
        self._places = weakref.WeakKeyDictionary()
        for tensor in writes:
            self._places.setdefault(tensor.untyped_storage(), []).append((_Extent.of(tensor), True))
        # A rank may gather in place, and its own part of the output then stays as it is.
        for tensor in reads if signature.name.endswith("gather") else ():
            self._places.get(tensor.untyped_storage(), []).append((_Extent.of(tensor), False))

    def are_freed(self) -> bool:
        return not self._places

    def judge(self, access: Access) -> Literal["apart", "doubtful", "wrong"]:
        places = self._places.get(access.tensor.untyped_storage())
        if not places or not access.tensor.numel():
            return "apart"
        used = _Extent.of(access.tensor)
        if all(used.stop <= each.start or each.stop <= used.start for each, _ in places):
            return "apart"
        # Two columns of a matrix span the same bytes and share none, so each byte is marked.
        size = max(used.stop, *(each.stop for each, _ in places))
        marks = torch.zeros(size, dtype=torch.bool, device="cpu")
        for place, written in places:
            marks.as_strided(*place).fill_(written or access.writes)
        if not (touched := marks.as_strided(*used)).any():
            return "apart"
        return "doubtful" if self._may_be_legal(access, bool(touched.all())) else "wrong"

    def _may_be_legal(self, access: Access, within: bool) -> bool:
        if access.group == self._group:  # unlike gloo, a device runs a group's calls in order
            return True
        if access.name == "numpy" or "::" in access.name:  # the values may not be used
            return True
        overwrites = access.writes and access.name == "copy_"
        return bool(_SELECTING.search(access.name)) and not within and not overwrites
