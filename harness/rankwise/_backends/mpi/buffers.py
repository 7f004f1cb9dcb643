"""Tensors as MPI sees them: copies that are flat, dense and on the CPU, whatever the original."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from mpi4py import MPI

__tracebackhide__ = True

# MPI has no half-precision types, and a bool is reduced as a byte.
_REDUCED_AS = {
    torch.float64: (torch.float64, MPI.DOUBLE),
    torch.float32: (torch.float32, MPI.FLOAT),
    torch.float16: (torch.float32, MPI.FLOAT),
    torch.bfloat16: (torch.float32, MPI.FLOAT),
    torch.complex128: (torch.complex128, MPI.C_DOUBLE_COMPLEX),
    torch.complex64: (torch.complex64, MPI.C_FLOAT_COMPLEX),
    torch.int64: (torch.int64, MPI.INT64_T),
    torch.int32: (torch.int32, MPI.INT32_T),
    # Some MPIs saturate small integers where torch wraps, or compare unsigned ones as signed.
    torch.int16: (torch.int32, MPI.INT32_T),
    torch.int8: (torch.int32, MPI.INT32_T),
    torch.uint8: (torch.int32, MPI.INT32_T),
    torch.bool: (torch.uint8, MPI.UINT8_T),
}
_DATATYPES = dict(_REDUCED_AS.values())
_SUMS = {"SUM": MPI.SUM, "AVG": MPI.SUM, "PREMUL_SUM": MPI.SUM}
_ARITHMETIC = {**_SUMS, "PRODUCT": MPI.PROD, "MIN": MPI.MIN, "MAX": MPI.MAX}
_BITWISE = {"BAND": MPI.BAND, "BOR": MPI.BOR, "BXOR": MPI.BXOR}
_LOGICAL = {**_BITWISE, "SUM": MPI.BOR, "MAX": MPI.BOR, "PRODUCT": MPI.BAND, "MIN": MPI.BAND}


def admit(tensors: Iterable[torch.Tensor]) -> None:
    """Refuse what cannot be copied, and let the caller's stream finish writing the rest."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"the mpi backend takes tensors, not {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise NotImplementedError(
                "the mpi backend takes no sparse, nested or quantized tensors: make them dense"
            )
        if tensor.is_meta:
            raise NotImplementedError("the mpi backend takes no meta tensors: they have no data")
        if not tensor.is_cpu:
            torch.accelerator.current_stream(tensor.device).synchronize()


def nbytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def empty(count: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="cpu")


def pack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their bytes, one tensor after another."""
    flats = [flatten([tensor], tensor.dtype).view(torch.uint8) for tensor in tensors]
    return flats[0] if len(flats) == 1 else torch.cat([empty(0), *flats])


def unpack(data: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    start = 0
    for tensor in tensors:
        piece = data[start : (start := start + nbytes([tensor]))]
        aligned = piece.clone() if piece.storage_offset() % tensor.element_size() else piece
        if tensor.numel():
            unflatten(aligned.view(tensor.dtype), [tensor])


def flatten(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Their elements, one tensor after another."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = empty(sum(sizes), dtype)
    with torch.inference_mode():
        for piece, tensor in zip(flat.split(sizes), tensors, strict=True):
            piece.view(tensor.shape).copy_(tensor)
    return flat


def unflatten(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    # Like torch's own backends, write behind the back of autograd and its version counters.
    with torch.inference_mode():
        for piece, tensor in zip(flat.split([t.numel() for t in tensors]), tensors, strict=True):
            tensor.data.copy_(piece.view(tensor.shape))


def memory(flat: torch.Tensor) -> MPI.buffer:
    """A view that does not keep `flat` alive."""
    return MPI.buffer.fromaddress(flat.data_ptr(), nbytes([flat]))


def raw(data: torch.Tensor) -> tuple[Any, ...]:
    return memory(data), MPI.BYTE


def ragged(data: torch.Tensor, counts: Sequence[int]) -> tuple[Any, ...]:
    return memory(data), counts, [0, *accumulate(counts)][:-1], MPI.BYTE


def _flip(bits: torch.Tensor) -> torch.Tensor:
    """Map the bits of floats to integers that sort in the same order, or map them back."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


@dataclass(frozen=True)
class Reduction:
    """A reduce op on tensors of one dtype."""

    name: str
    dtype: torch.dtype
    op: MPI.Op
    factor: Any = None

    @classmethod
    def of(cls, reduce_op: Any, tensors: Sequence[torch.Tensor]) -> "Reduction":
        if len(dtypes := {tensor.dtype for tensor in tensors}) != 1:
            raise ValueError(
                f"a reduction needs tensors of one dtype, not {sorted(map(str, dtypes))}"
            )
        dtype = dtypes.pop()
        name = getattr(reduce_op, "op", reduce_op).name  # a ReduceOp, or only its kind
        if dtype.is_complex:
            ops = _SUMS
        elif dtype.is_floating_point:
            ops = _ARITHMETIC
        else:
            ops = _LOGICAL if dtype is torch.bool else {**_ARITHMETIC, **_BITWISE}
        scaled = name == "PREMUL_SUM"
        whole = not (dtype.is_floating_point or dtype.is_complex)
        if dtype not in _REDUCED_AS or name not in ops or (scaled and whole):
            raise NotImplementedError(f"the mpi backend cannot take the {name} of {dtype} tensors")
        return cls(name, dtype, ops[name], reduce_op.__getstate__()[1] if scaled else None)

    def __str__(self) -> str:
        return f"{self.name} of {str(self.dtype).removeprefix('torch.')}"

    @property
    def _compares_floats(self) -> bool:
        return self.dtype.is_floating_point and self.name in ("MIN", "MAX")

    def operand(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        flat = flatten(tensors, _REDUCED_AS[self.dtype][0])
        if self._compares_floats:
            # MPI keeps or drops a NaN by its position, and so differently on each rank.
            keys = _flip(flat.view(torch.int64 if flat.dtype is torch.float64 else torch.int32))
            limits = torch.iinfo(keys.dtype)
            return keys.masked_fill_(flat.isnan(), limits.max if self.name == "MAX" else limits.min)
        if isinstance(self.factor, torch.Tensor):
            return flat.mul_(self.factor.item())
        return flat if self.factor is None else flat.mul_(self.factor)

    def typed(self, flat: torch.Tensor) -> tuple[Any, ...]:
        return memory(flat), _DATATYPES[flat.dtype]

    def deliver(self, flat: torch.Tensor, tensors: Sequence[torch.Tensor], size: int) -> None:
        if self._compares_floats:
            flat = _flip(flat).view(_REDUCED_AS[self.dtype][0])
        elif self.name == "AVG":
            exact = flat.is_floating_point() or flat.is_complex()
            flat.div_(size, rounding_mode=None if exact else "trunc")
        unflatten(flat, tensors)
