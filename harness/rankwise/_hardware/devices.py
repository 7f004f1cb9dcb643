"""The devices that this process may use, and the refusal when they are too few."""

from __future__ import annotations

import os

from .inventory import Device, installed

KINDS = ("cpu", "cuda", "xpu")
MASK_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
_BACKENDS = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}


class MissingHardware(RuntimeError):
    """The machine has fewer devices than a test needs."""

    infrastructure = True


def backend_for(kind: str) -> str:
    """Returns the process group backend for a kind of hardware."""
    _check_kind(kind)
    return _BACKENDS[kind]


def count_devices(kind: str) -> int:
    """Counts the devices inside any inherited mask; for `cpu`, the CPUs we may run on."""
    _check_kind(kind)
    return len(os.sched_getaffinity(0)) if kind == "cpu" else len(visible_devices(kind))


def visible_devices(kind: str) -> list[str]:
    """Returns the usable accelerators, each as the mask entry that selects it."""
    devices = installed(kind)
    mask = os.environ.get(MASK_VARIABLES[kind])
    # An empty mask hides every device from CUDA, and none from Level Zero.
    if mask is None or (kind == "xpu" and not mask):
        return [str(index) for index in range(len(devices))]
    entries = [entry.strip() for entry in mask.split(",")]
    return _cuda_mask(entries, devices) if kind == "cuda" else _xpu_mask(entries, devices)


def require_devices(kind: str, need: int) -> None:
    """Raises `MissingHardware` unless `need` ranks can each have a device. Ranks share CPUs."""
    if kind != "cpu" and count_devices(kind) < need:
        raise MissingHardware(describe_shortage(kind, f"{need} device{'' if need == 1 else 's'}"))


def describe_shortage(kind: str, need: str) -> str:
    """Says what is needed, what is here, and the ways on."""
    variable = MASK_VARIABLES[kind]
    mask = f" inside {variable}={os.environ[variable]!r}" if variable in os.environ else ""
    return (
        f"{kind}: needs {need}, found {count_devices(kind)}{mask}. "
        "Run on a pool that has them with --config=remote, or on this machine's CPUs with "
        "--config=cpu (without Bazel: --rankwise-device=cpu)."
    )


def _cuda_mask(entries: list[str], devices: list[Device]) -> list[str]:
    """CUDA stops at the first entry that names no device, and rejects a mask with a repeat."""
    chosen: dict[int | str, str] = {}
    for entry in entries:
        matches: list[int | str] = []
        if entry.isdecimal():
            matches = [int(entry)] if int(entry) < len(devices) else []
        elif entry.startswith("GPU-"):
            matches = [i for i, device in enumerate(devices) if device.uuid.startswith(entry)]
        elif entry.startswith("MIG-") and devices:
            matches = [entry]
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen[matches[0]] = entry
    return list(chosen.values())


def _xpu_mask(entries: list[str], devices: list[Device]) -> list[str]:
    """Level Zero ignores entries that name no device. `1.0` is the first tile of card 1."""

    def exists(entry: str) -> bool:
        card, dot, tile = entry.partition(".")
        if not card.isdecimal() or int(card) >= len(devices):
            return False
        return not dot or (tile.isdecimal() and int(tile) < devices[int(card)].tiles)

    return list(dict.fromkeys(filter(exists, entries)))


def _check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ValueError(f"unknown hardware {kind!r}; choose from {', '.join(KINDS)}")
