"""Lists a machine's accelerators from the kernel's files, so that no driver is initialised."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

SUBSTITUTE = "RANKWISE_TEST_INVENTORY"
"""Replaces the machine's inventory in rankwise's own tests, as in `cuda=4,xpu=2`."""

_INTEL = "0x8086"
_INTEGRATED_SLOT = "0000:00:02.0"


@dataclass(frozen=True)
class Device:
    """One accelerator, as its driver would enumerate it without a mask."""

    node: Path | None = None
    uuid: str = ""
    tiles: int = 1


def installed(kind: str, root: Path = Path("/")) -> list[Device]:
    """Returns every `cuda` or `xpu` device whose node exists under `root`."""
    substitute = os.environ.get(SUBSTITUTE)
    if substitute is not None:
        return _substituted(kind, substitute)
    return _nvidia(root) if kind == "cuda" else _intel(root)


def _substituted(kind: str, text: str) -> list[Device]:
    counts = {}
    for entry in filter(None, text.split(",")):
        match = re.fullmatch(r"\s*(cuda|xpu)=([0-9]+)\s*", entry)
        if match is None:
            raise ValueError(f"{SUBSTITUTE}={text!r} is malformed; write it like cuda=4,xpu=2")
        counts[match[1]] = int(match[2])
    return [Device(uuid=f"GPU-{index:08x}") for index in range(counts.get(kind, 0))]


def _nvidia(root: Path) -> list[Device]:
    # In a container /proc can list all of the host's GPUs; only those with a node are usable.
    uuids = {}
    for information in root.glob("proc/driver/nvidia/gpus/*/information"):
        fields = dict(re.findall(r"^([^:\n]+):\s*(\S+)", _read(information), re.MULTILINE))
        uuids[f"nvidia{fields.get('Device Minor')}"] = fields.get("GPU UUID", "")
    nodes = _numbered(root / "dev", "nvidia")
    return [Device(node, uuids.get(node.name, "")) for node in nodes]


def _intel(root: Path) -> list[Device]:
    discrete: list[Device] = []
    integrated: list[Device] = []
    for node in _numbered(root / "dev/dri", "renderD"):
        pci = root / "sys/class/drm" / node.name / "device"
        if _read(pci / "vendor") == _INTEL:
            group = integrated if pci.resolve().name == _INTEGRATED_SLOT else discrete
            group.append(Device(node, tiles=_tiles(pci)))
    # torch uses an integrated GPU only on a machine without a discrete one.
    cards = discrete or integrated
    if os.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE":
        return cards
    return [Device(card.node) for card in cards for _ in range(card.tiles)]


def _tiles(pci: Path) -> int:
    tiles = _numbered(pci, "tile")
    if not tiles and _read(pci / "device").startswith("0x0b"):
        # i915 lists GTs, not tiles. They coincide on Data Center Max; elsewhere one is for media.
        tiles = list(pci.glob("drm/card*/gt/gt[0-9]"))
    return max(len(tiles), 1)


def _numbered(directory: Path, stem: str) -> list[Path]:
    paths = [path for path in directory.glob(f"{stem}*") if path.name[len(stem) :].isdigit()]
    return sorted(paths, key=lambda path: int(path.name[len(stem) :]))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
