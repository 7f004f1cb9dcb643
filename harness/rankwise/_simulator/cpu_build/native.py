"""The Python side of csrc/simulator.cpp's interface."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any

import torch

from rankwise._backends.compiled import NativePart
from rankwise._oplog import operation_log
from rankwise._simulator.core import gaps

SIMULATOR = NativePart(
    "the device simulator", "simulator", Path(__file__).with_name("csrc") / "simulator.cpp"
)

_NoteGap = ctypes.CFUNCTYPE(None, c_char_p)
_Report = ctypes.CFUNCTYPE(None, c_char_p, c_char_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "install": (None, c_bool, c_int, c_size_t, c_char_p, _NoteGap),
    "start": (None,),
    "in_bad_fork": (c_bool,),
    "device_count": (c_int,),
    "current_device": (c_int,),
    "current_stream": (c_int, c_int),
    "physical_index": (c_int, c_int),
    "stream_handle": (c_size_t, c_int, c_int),
    "elapsed": (c_double, c_void_p, c_void_p),
    "default_generator": (py_object, c_int),
    "device_allocator": (c_void_p,),
    "pinned_allocator": (c_void_p,),
    "pin": (c_bool, c_void_p, c_size_t),
    "unpin": (c_bool, c_void_p),
    "fraction": (c_double, c_int),
    "set_fraction": (None, c_int, c_double),
    "swap_memory": (None, c_void_p, c_void_p),
    "alias": (py_object, c_void_p, c_int),
    "sync_debug_mode": (c_int,),
    "set_sync_debug_mode": (None, c_int),
    "watch": (None, _Report),
    "record_host_read": (None, c_void_p, c_char_p),
    "is_being_copied": (c_bool, c_void_p),
    "record_access": (None, c_void_p, c_bool, c_char_p),
}
_callbacks: list[object] = []  # C holds only their addresses
before_synchronize: list[Callable[[int], None]] = []


@functools.cache
def calls() -> ctypes.CDLL:
    """The library. Calls keep the GIL, and raise what goes wrong."""
    return SIMULATOR.load(_SIGNATURES, ctypes.PyDLL)


def install(device_type: str, devices: int, memory: int, traits: str) -> None:
    note = _NoteGap(lambda what: gaps.note(what.decode()))
    _callbacks.append(note)
    calls().rankwise_install(device_type == "cuda", devices, memory, traits.encode(), note)


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor on the same memory, which stays valid even if the storage is resized."""
    if tensor.is_cpu:
        return tensor
    view: torch.Tensor = calls().rankwise_alias(tensor._cdata, -1)
    return view


def on_synchronize(callback: Callable[[int], None]) -> None:
    """Call this with a device's index whenever the host is to wait for that whole device."""
    before_synchronize.append(callback)


@functools.cache  # C holds only its address
def _reporter(report: Callable[[str, str], None]) -> Any:
    def tell(kind: bytes, message: bytes) -> None:
        if kind == b"unchecked":
            operation_log.unchecked(message.decode())
        else:
            report(kind.decode(), message.decode())

    return _Report(tell)


def watch_streams(report: Callable[[str, str], None] | None) -> None:
    calls().rankwise_watch(_Report() if report is None else _reporter(report))


def record_access(tensor: torch.Tensor, write: bool, what: str) -> None:
    """Count a read or write that goes round the dispatcher as work on the current stream."""
    calls().rankwise_record_access(tensor._cdata, write, what.encode())
