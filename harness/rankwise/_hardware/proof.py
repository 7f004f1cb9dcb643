"""Proves that this torch can use a kind of hardware, without starting a driver in this process."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .catalog import kinds, rank_defaults
from .declaration import Hardware
from .devices import MissingHardware, count_devices, require_devices, ways_on

_PATIENCE = 300  # seconds; a cold driver on a large machine takes a minute
# For each kind and value of its masks: what was wrong, if anything, with each count of devices.
_faults: dict[tuple[str | None, ...], dict[int, str]] = {}


def prove(hardware: Hardware, need: int = 1) -> None:
    """Raises `MissingHardware` unless torch computes on `need` devices and the backend reduces.

    Another interpreter tries it, once, because a process that has started a driver cannot fork.
    """
    if not hardware.is_accelerator:
        return
    faults = _faults.setdefault((hardware.name, *map(os.environ.get, hardware.masks)), {})
    if any(count >= need and not fault for count, fault in faults.items()):
        return
    require_devices(hardware.name, need)
    if need not in faults:
        faults[need] = find_fault(hardware, need).rstrip(".")
    if fault := faults[need]:
        raise MissingHardware(f"{hardware.name}: {fault}. {hardware.install} {ways_on(hardware)}")


def find_fault(hardware: Hardware, need: int) -> str:
    """Tries `need` devices in another interpreter. Returns what went wrong, or nothing."""
    import subprocess
    import tempfile

    environment = {**rank_defaults(hardware.name), **hardware.import_defaults, **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    source = Path(__file__).with_name("trial.py").read_text()
    with tempfile.NamedTemporaryFile("r") as answer:
        arguments = [answer.name, hardware.device_type, hardware.backend, str(need)]
        try:
            done = subprocess.run(
                [sys.executable, "-c", source, *arguments, *hardware.imports],
                env=environment,
                cwd="/",  # in a checkout of torch, `import torch` would find the sources
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_PATIENCE,
            )
        except subprocess.TimeoutExpired:
            return f"torch hung for {_PATIENCE} s on its first use of the device"
        fault = answer.read()
    if fault or done.returncode == 0:
        return fault
    last = "".join(done.stderr.strip().splitlines()[-1:])
    return f"torch's first use of the device ended with code {done.returncode}: {last}"


@contextmanager
def counting_without_driver() -> Iterator[None]:
    """Makes torch's `device_count()` use our count, for hardware where torch's starts the driver.

    PyTorch's own test utilities ask `is_available()` of every device type when they are imported. A
    template that had started a driver in that way could not fork ranks.
    """
    import torch

    built_for = getattr(torch.accelerator.current_accelerator(), "type", None)
    with ExitStack() as stack:
        for hardware in kinds():
            if hardware.counting_starts_driver and hardware.device_type == built_for:
                stack.enter_context(_counting(hardware))
        yield


@contextmanager
def _counting(hardware: Hardware) -> Iterator[None]:
    module = hardware.torch_module()
    original = module.device_count

    def device_count() -> int:
        # Where we find none, torch may know better. And an import may keep this function.
        if module.device_count is device_count and (count := count_devices(hardware.name)):
            return count
        return int(original())

    module.device_count = device_count
    try:
        yield
    finally:
        module.device_count = original
