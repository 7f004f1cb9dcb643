"""Intel's GPUs, with XCCL."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..declaration import Device, Hardware, Selection
from .files import numbered, read

_MASK, _SELECTOR = "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"
_HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
_INTEL = "0x8086"
_INTEGRATED_SLOT = "0000:00:02.0"
# By the first byte of the PCI device number, as in the kernel's include/drm/intel/pciids.h.
_MODELS = {"0x0b": "pvc", "0x56": "dg2", "0xe2": "bmg", "0x64": "lnl", "0xb0": "ptl"}


def _discover(root: Path) -> list[Device]:
    discrete: list[Device] = []
    integrated: list[Device] = []
    for node in numbered(root / "dev/dri", "renderD"):
        pci = root / "sys/class/drm" / node.name / "device"
        if read(pci / "vendor") == _INTEL:
            slot = pci.resolve().name
            group = integrated if slot == _INTEGRATED_SLOT else discrete
            group.append(Device(slot, _MODELS.get(read(pci / "device")[:4], ""), tiles=_tiles(pci)))
    # torch uses an integrated GPU only on a machine without a discrete one.
    return sorted(discrete or integrated, key=lambda card: card.name)


def _tiles(pci: Path) -> int:
    tiles = numbered(pci, "tile")
    if not tiles and read(pci / "device").startswith("0x0b"):
        # i915 lists GTs, not tiles. They coincide on Data Center Max; elsewhere one is for media.
        tiles = list(pci.glob("drm/card*/gt/gt[0-9]"))
    return max(len(tiles), 1)


def _select(cards: Sequence[Device], environment: Mapping[str, str]) -> Selection:
    """Level Zero ignores entries that name no device, and an empty mask. It keeps its own order."""
    tiles = [tuple(f"{card.name}-{tile}" for tile in range(card.tiles)) for card in cards]
    entries = {entry.strip() for entry in environment.get(_MASK, "").split(",")} - {""}
    chosen: Selection = {}
    if environment.get(_HIERARCHY) == "COMPOSITE":
        # A card is one device, however many of its tiles the mask names. `1.0` is its first tile.
        for card, names in enumerate(tiles):
            parts = {f"{card}.{tile}": name for tile, name in enumerate(names)}
            if not entries or str(card) in entries:
                chosen[str(card)] = names
            elif named := [part for part in parts if part in entries]:
                chosen[",".join(named)] = tuple(parts[part] for part in named)
    else:
        # Each tile is a device, and `1.0` names none.
        for index, name in enumerate(name for names in tiles for name in names):
            if not entries or str(index) in entries:
                chosen[str(index)] = (name,)
    selector = environment.get(_SELECTOR, "")
    return {
        entry: names
        for index, (entry, names) in enumerate(chosen.items())
        if _is_selected(index, selector)
    }


def _is_selected(index: int, selector: str) -> bool:
    """SYCL's terms are `BACKEND:DEVICES`, with `!` to discard. torch uses only level_zero."""
    accepted, discarded = [], []
    for term in filter(None, selector.lower().replace(" ", "").split(";")):
        backend, _, devices = term.removeprefix("!").partition(":")
        roots = {device.partition(".")[0] for device in devices.split(",")}
        matches = backend in ("level_zero", "*") and bool(roots & {"*", "gpu", str(index)})
        if term.startswith("!"):
            discarded.append(matches)
        else:
            accepted.append(matches)
    return not any(discarded) and (any(accepted) or not accepted)


XPU = Hardware(
    name="xpu",
    device_type="xpu",
    backend="xccl",
    install="Install an XPU build of torch, and Intel's GPU driver.",
    discover=_discover,
    mask_variable=_MASK,
    inner_masks=[_SELECTOR],
    select=_select,
    numbering_variables=[_HIERARCHY],
    nodes=["/dev/dri", "/dev/infiniband"],
    driver_nodes=["/dev/dri/"],
    counting_starts_driver=True,
    libraries=["libze_", "libigc", "libigdgmm", "libOpenCL.so"],
    # Left to choose, oneCCL skips `lo`, which is all that a pool's sandbox has.
    rank_defaults={"CCL_KVS_IFACE": "lo", "FI_TCP_IFACE": "lo"},
    # oneCCL does not start on libfabric's `shm` alone.
    shared_with_mpi=["FI_PROVIDER"],
    group_prefixes=["TORCH_XCCL_"],
    recorded_prefixes=["CCL_", _MASK, _SELECTOR, _HIERARCHY],
    can_simulate=True,
)
