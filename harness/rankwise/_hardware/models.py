"""Whether devices are of the model, or have the capability, that a suite asks for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from .declaration import Hardware
from .devices import SUBSTITUTE, MissingHardware, installed, visible, ways_on

REQUEST = re.compile(r"[a-z0-9]+|([a-z]+)([0-9]+)\+")
"""A word of a device's description, or a least number after some letters."""


def descriptions(hardware: Hardware, root: Path = Path("/")) -> list[str]:
    """The distinct descriptions of the visible devices, as words in lower case."""
    locks = [name for names in visible(hardware, root).values() for name in names]
    if not locks:
        return []
    devices = installed(hardware, root)
    # A tile is named after its card. The name of any other part tells nothing of its card.
    used = [d for d in devices if any(f"{name}-".startswith(f"{d.name}-") for name in locks)]
    found = set()
    for model in {device.model for device in used or devices}:
        if hardware.capability and SUBSTITUTE not in os.environ:
            model += f" {hardware.capability(root, model)}"
        found.add(" ".join(dict.fromkeys(re.findall(r"[a-z0-9]+", model.lower()))))
    return sorted(found)


def satisfies(described: Sequence[str], wanted: str) -> bool:
    """Whether every described device fits the request, since a lease may take any of them."""
    return not wanted or (bool(described) and all(_fits(each, wanted) for each in described))


def _fits(description: str, wanted: str) -> bool:
    request = REQUEST.fullmatch(wanted)
    if not (request and request[1]):
        return wanted in description.split()
    numbers = re.findall(rf"\b{request[1]}([0-9]+)\b", description)
    return any(int(number) >= int(request[2]) for number in numbers)


def require_model(hardware: Hardware, wanted: str) -> None:
    if wanted and not satisfies(found := descriptions(hardware), wanted):
        shown = " and ".join(repr(each or "an unknown model") for each in found)
        cure = f"Show only those that fit with {hardware.mask_variable}. " if found[1:] else ""
        raise MissingHardware(
            f"{hardware.name}: needs {wanted} devices, found {shown}. {cure}{ways_on(hardware)}"
        )
