"""torch.cuda.FloatTensor and its kin, which the CPU build has but refuses to call."""

from collections.abc import Callable
from typing import Any

import torch

from rankwise import _patches
from rankwise._simulator.core.gaps import not_simulated

__tracebackhide__ = True

_ELEMENTS = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


class LegacyType(type):
    original: Any

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        device = options.pop("device", "cuda")
        return torch.empty(0, dtype=cls.original.dtype, device=device).new(*arguments, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def _for_the_host_only(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def set_default_tensor_type(kind: Any) -> None:
        if isinstance(kind, LegacyType):
            not_simulated("a cuda default tensor type (torch.set_default_device works)")
        original(kind)

    return set_default_tensor_type


def install() -> None:
    for element in _ELEMENTS:
        target = f"torch.cuda:{element}Tensor"
        # `Tensor.type()` goes by the name.
        name, members = target.replace(":", "."), {"original": _patches.get(target)}
        _patches.put(target, LegacyType(name, (), members))
    _patches.wrap("torch._C:_set_default_tensor_type", _for_the_host_only)
