"""Installs each part of the simulator, here and in the processes that this one spawns."""

import sys
from typing import Any

from rankwise import _patches
from rankwise._simulator import collectives
from rankwise._simulator.core import kernels, refusals
from rankwise._simulator.cpu_build import (
    bindings,
    data_parallel,
    legacy_types,
    native,
    operators,
    storage,
    streams,
)


class _InstallsOnArrival:
    """Unpickling this installs the simulator in a process that multiprocessing has spawned.

    It carries `sys.path`, because multiprocessing has not yet set it there.
    """

    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        code = (
            "import sys; sys.path[:] = path; import rankwise._simulator as s; s.install(*arguments)"
        )
        return exec, (code, {"path": list(sys.path), "arguments": self._arguments})


def install(device_type: str, devices: int, memory: int) -> None:
    native.calls()  # whatever can be refused comes before any change to torch
    collectives.load()
    traits = operators.traits(device_type)
    kernels.install(device_type)  # the CPU's kernels then fill what these leave
    native.install(device_type, devices, memory, traits)
    for part in (bindings, streams, storage, refusals, collectives):
        part.install(device_type)
    if device_type == "cuda":
        legacy_types.install()
        data_parallel.install()
    installer = _InstallsOnArrival(device_type, devices, memory)
    _patches.wrap(
        "multiprocessing.spawn:get_preparation_data",
        lambda original: lambda name: {**original(name), "rankwise": installer},
    )
