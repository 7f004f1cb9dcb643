"""What kind of value an assertion was given, and its conversion to one that can be compared.

Types from torch and numpy are looked up in ``sys.modules``: nobody can hold an instance of a class
whose module was never imported, so plain Python values are compared without loading either.
"""

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_TENSOR = "torch:Tensor"
_ARRAY = "numpy:ndarray"
_SHARDED = "torch.distributed._shard.sharded_tensor:ShardedTensorBase"
_DTENSOR = "torch.distributed.tensor:DTensor"
_TORCH_SEQUENCES = (
    "torch.nn:Sequential",
    "torch.nn:ModuleList",
    "torch.nn:ParameterList",
    "torch._C:ScriptList",
    "torch.utils.data:Subset",
)
_TORCH_MAPPINGS = ("torch.nn:ModuleDict", "torch.nn:ParameterDict", "torch._C:ScriptDict")
_TORCH_DTYPE_NAMES = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}


def cast_like(value: Any, other: Any) -> Any:
    if not (isinstance(value, Sequence) and _is(other, _TENSOR)) or _is(other, _DTENSOR):
        return value
    import torch

    if _is(other, _SHARDED):
        return torch.as_tensor(value, dtype=other.metadata().tensor_properties.dtype)
    if other.is_nested:
        return value
    return torch.as_tensor(value, dtype=other.dtype, device=other.device)


def unpack(value: Any) -> Any:
    """Turn what ``assert_close`` cannot take into a tensor or a sequence."""
    if _is(value, _ARRAY) and value.dtype.name not in _TORCH_DTYPE_NAMES:
        return value.tolist()
    if _is(value, _TENSOR, "torch:TypedStorage"):
        import torch

        if isinstance(value, torch.TypedStorage):
            return torch.empty(0, dtype=value.dtype, device=value.device).set_(value)
        if value.is_nested and value.layout == torch.strided:
            return value.unbind()
    return value


def as_tensor(value: Any) -> Any:
    import torch

    if not _is(value, _ARRAY):
        return value
    shareable = (
        value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0
    )
    return torch.as_tensor(value if shareable else value.astype(value.dtype.name))


def item(value: Any, path: str) -> Any:
    if is_tensor_like(value) and math.prod(value.shape) != 1:
        raise ValueError(
            f"actual{path}: a number compares only with one element, got shape {tuple(value.shape)}"
        )
    return value.item() if hasattr(value, "item") else value


def _is(value: object, *names: str) -> bool:
    for name in names:
        module, _, attribute = name.partition(":")
        if isinstance(value, getattr(sys.modules.get(module), attribute, ())):
            return True
    return False


def is_tensor_like(value: object) -> bool:
    return _is(value, _TENSOR, _ARRAY)


def is_number(value: object) -> bool:
    if _is(value, "numpy:number", "numpy:bool_"):
        return not _is(value, "numpy:timedelta64")
    return isinstance(value, int | float | complex)


def is_sequence(value: object) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str)) or _is(
        value, *_TORCH_SEQUENCES
    )


def is_mapping(value: object) -> bool:
    return isinstance(value, Mapping) or _is(value, *_TORCH_MAPPINGS)


def fields(value: Any) -> list[str]:
    """The fields that a dataclass instance's ``==`` looks at; none for anything else."""
    if not (dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__):
        return []
    return (
        [] if isinstance(value, type) else [f.name for f in dataclasses.fields(value) if f.compare]
    )


def holds_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(holds_tensor, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_tensor, value))
    return is_tensor_like(value) or any(
        holds_tensor(getattr(value, name)) for name in fields(value)
    )


def is_sharded(value: object) -> bool:
    return _is(value, _SHARDED)


def is_dtensor(value: object) -> bool:
    return _is(value, _DTENSOR)


def is_bool(value: object) -> bool:
    return isinstance(value, bool) or _is(value, "numpy:bool_")
