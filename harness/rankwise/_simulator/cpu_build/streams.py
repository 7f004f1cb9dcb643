"""The bases of torch.cuda's and torch.xpu's streams and events, on torch's generic ones."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from rankwise import _patches
from rankwise._backends.opaque import opaque
from rankwise._oplog import operation_log
from rankwise._simulator.core.gaps import not_simulated
from rankwise._simulator.cpu_build.native import calls

_POOL_SIZE = 32  # see csrc/machine.h


class StreamBase(torch.Stream):
    def __new__(cls, priority: int = 0, stream_ptr: int = 0, **identity: int) -> Any:
        if stream_ptr:
            not_simulated("external streams")
        torch.get_device_module().init()
        return super().__new__(cls, priority=priority, **identity)

    @property
    def priority(self) -> int:
        return -1 if self.stream_id > _POOL_SIZE else 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    @property
    def cuda_stream(self) -> int:
        return int(calls().rankwise_stream_handle(self.device_index, self.stream_id))

    sycl_queue = cuda_stream


class EventBase(torch.Event):
    _timed: bool

    def __new__(cls, enable_timing: bool = False, **_: bool) -> Any:
        event = super().__new__(cls, enable_timing=enable_timing)
        event._timed = enable_timing
        return event

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return super().device if self.event_id else None

    @property
    def cuda_event(self) -> int:
        return self.event_id

    sycl_event = cuda_event

    def elapsed_time(self, end: Any) -> float:
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return float(calls().rankwise_elapsed(self.event_id, end.event_id))

    def ipc_handle(self) -> bytes:
        not_simulated("events shared between processes")

    @classmethod
    def from_ipc_handle(cls, device: Any, ipc_handle: bytes) -> Any:
        not_simulated("events shared between processes")


def _noting_the_read(tolist: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    """`tolist` reads pinned memory without an operator, so csrc/pinned_use.h must be told."""

    @functools.wraps(tolist)
    @opaque
    def noted(self: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            calls().rankwise_record_host_read(self._cdata, b"tolist")
        return tolist(self)

    return noted


def _noting_the_pickle(reduce: Callable[[torch.Tensor, int], Any]) -> Callable[..., Any]:
    """So do `torch.save` and pickle. `copy.copy` makes the same call, but shares the memory."""

    @functools.wraps(reduce)
    @opaque
    def noted(self: torch.Tensor, protocol: int) -> Any:
        if sys._getframe(1).f_globals.get("__name__") != "copy":
            with torch._C.DisableTorchFunction():
                calls().rankwise_record_host_read(self._cdata, b"torch.save or pickle")
        return reduce(self, protocol)

    return noted


def _noting_the_view(numpy: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's accesses cannot be seen. The program may still wait first, so this is no finding."""

    @functools.wraps(numpy)
    @opaque
    def noted(self: torch.Tensor, **options: bool) -> Any:
        with torch._C.DisableTorchFunction():
            if calls().rankwise_is_being_copied(self._cdata):
                operation_log.unchecked("gives NumPy memory that a non_blocking copy may still use")
        return numpy(self, **options)

    return noted


def install(device_type: str) -> None:
    """Supplies the bases, and reloads the module whose classes torch derived from placeholders."""
    _patches.wrap("torch:Tensor.tolist", _noting_the_read)
    _patches.wrap("torch:Tensor.__reduce_ex__", _noting_the_pickle)
    _patches.wrap("torch:Tensor.numpy", _noting_the_view)
    _patches.put(f"torch._C:_{device_type.title()}StreamBase", StreamBase)
    _patches.put(f"torch._C:_{device_type.title()}EventBase", EventBase)
    module = importlib.reload(importlib.import_module(f"torch.{device_type}.streams"))
    for name in ("Stream", "Event", "ExternalStream"):
        if hasattr(module, name):
            _patches.put(f"torch.{device_type}:{name}", getattr(module, name))
