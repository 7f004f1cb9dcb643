"""Symmetric memory on the CPU, behind torch's own API. Its first use loads the allocator."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import _SymmetricMemory

from rankwise._backends.opaque import opaque
from rankwise._backends.symmetric import persistent

__tracebackhide__ = True

_loading = threading.Lock()
_backend_of = _SymmetricMemory.get_backend


@functools.cache
def install() -> None:
    """Wrap the calls that can be a process's first to need an allocator."""
    wrappers = {"empty_strided_p2p": _empty, "rendezvous": _rendezvous, "get_backend": _get_backend}
    for name, wrap in wrappers.items():
        original = getattr(_SymmetricMemory, name)
        wrapper = functools.wraps(original)(opaque(wrap(original)))
        setattr(_SymmetricMemory, name, staticmethod(wrapper))


def _prepare(device: Any) -> None:
    """Anything but a device is left for torch to refuse."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device) and device.type == "cpu":
        with _loading:
            if _backend_of(device) is None:
                from rankwise._backends.symmetric import native, rendezvous, signals

                native.register(rendezvous.meet, signals.perform)


def _free(address: int) -> None:
    """torch never frees a persistent allocation. Ours ignores an address that is not its own."""
    if _backend_of(torch.device("cpu")) == "RANKWISE":
        from rankwise._backends.symmetric import native

        native.calls().rankwise_free(address)


def _empty(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def empty_strided_p2p(
        size: Any,
        stride: Any,
        dtype: Any,
        device: Any,
        group_name: Any = None,
        alloc_id: Any = None,
    ) -> torch.Tensor:
        _prepare(device)
        create = functools.partial(original, size, stride, dtype, device, group_name)
        return create(None) if alloc_id is None else persistent.allocate(alloc_id, create, _free)

    return empty_strided_p2p


def _rendezvous(original: Callable[..., Any]) -> Callable[..., Any]:
    def rendezvous(tensor: Any, group_name: Any = None) -> Any:
        _prepare(getattr(tensor, "device", None))
        return original(tensor, group_name)

    return rendezvous


def _get_backend(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_backend(device: Any) -> Any:
        _prepare(device)
        return original(device)

    return get_backend
