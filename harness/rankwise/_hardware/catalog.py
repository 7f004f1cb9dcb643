"""The declared kinds of hardware: rankwise's own, and those that installed packages add."""

import functools
import sys
from collections.abc import Mapping

from .builtin import BUILT_IN
from .declaration import Hardware

_GROUP = "rankwise.hardware"


class UnknownHardware(ValueError):
    """No usable declaration has this name or device type."""


@functools.cache
def _added() -> Mapping[str, Hardware]:
    from importlib.metadata import entry_points

    added: dict[str, Hardware] = {}
    for point in sorted(entry_points(group=_GROUP), key=lambda point: point.name):
        source = f"the entry point `{point.name} = {point.value}` in {_GROUP}"
        try:
            hardware = point.load()
        except Exception as error:
            message = f"{source} failed with {error!r}; mend or uninstall its package"
            raise UnknownHardware(message) from error
        if not isinstance(hardware, Hardware) or hardware.name != point.name:
            raise UnknownHardware(f"{source} must be a rankwise.Hardware(name={point.name!r})")
        if point.name in BUILT_IN or added.setdefault(point.name, hardware) is not hardware:
            raise UnknownHardware(f"{source} has a name that is taken; uninstall or rename it")
    return added


def kinds() -> tuple[Hardware, ...]:
    """Every kind, cpu first. The first call searches the installed packages."""
    return (*BUILT_IN.values(), *_added().values())


def names() -> tuple[str, ...]:
    return tuple(hardware.name for hardware in kinds())


def named(name: str) -> Hardware:
    """The kind with exactly this name. For one of rankwise's own, nothing is searched."""
    hardware = BUILT_IN.get(name) or _added().get(name)
    if hardware is None:
        raise UnknownHardware(f"unknown hardware {name!r}; choose from {', '.join(names())}")
    return hardware


def resolve(spelling: object, own: str = "cpu") -> Hardware:
    """The kind that a test means by a name or a device type, in a run on the kind `own`.

    Case and an index are ignored, and a `torch.device` stands for its type. Where kinds share a
    device type, the run's own is preferred.
    """
    text = spelling if isinstance(spelling, str) else getattr(spelling, "type", None)
    word, colon, index = str(text).strip().lower().partition(":")
    if isinstance(text, str) and (index.isdecimal() or not colon):
        if word == "privateuse1":
            word = _private_use(named(own))
        if word in (own, named(own).device_type):
            return named(own)
        if word in BUILT_IN or word in _added():
            return named(word)
        for hardware in kinds():
            if hardware.device_type == word:
                return hardware
    raise UnknownHardware(f"unknown device type {spelling!r}; choose from {', '.join(names())}")


def _private_use(own: Hardware) -> str:
    """The name that a vendor has given torch's spare device type."""
    if own.imports:
        own.torch_module()
    torch = sys.modules.get("torch")
    return str(torch._C._get_privateuse1_backend_name()) if torch else ""


def backend_for(kind: str) -> str:
    return named(kind).backend


def import_defaults(own: str) -> dict[str, str]:
    """The variables to default before torch is imported, in a run on `own`."""
    return {name: value for each in _in_use(own) for name, value in each.import_defaults.items()}


def rank_defaults(own: str) -> dict[str, str]:
    """The variables to default in each rank, in a run on `own`."""
    return {name: value for each in _in_use(own) for name, value in each.rank_defaults.items()}


def _in_use(own: str) -> list[Hardware]:
    """The kinds whose defaults apply: a test may name any of torch's backends. The last wins."""
    return [*BUILT_IN.values(), named(own)]
