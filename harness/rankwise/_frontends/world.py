"""What the `world` fixture gives a test."""

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


_DEFAULT = object()


def default_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed and distributed.group.WORLD


class _GroupField:
    """Looks the default group up on each use. Holding it would keep its sockets open once the
    test has destroyed it, and peers would wait on them for ever."""

    def __get__(self, world: object, owner: type) -> Any:
        if world is None:
            raise AttributeError("group")  # to the dataclass: the field has no default
        group = vars(world)["group"]
        return default_group() if group is _DEFAULT else group

    def __set__(self, world: object, group: object) -> None:
        vars(world)["group"] = _DEFAULT if group is default_group() else group


@dataclass(frozen=True)
class World:
    """One rank's view of the ranks that run a test. The group is ready, unless `init=False`."""

    rank: int
    size: int
    device: "torch.device"
    group: "torch.distributed.ProcessGroup" = _GroupField()  # type: ignore[assignment]
    stage: int = 0  # 1 in the second run of a test marked `ranks(..., then=N)`
    node: int = 0
    local_rank: int = None  # type: ignore[assignment]  # on its node; by default its rank
    restarts: int = 0  # how often the ranks have been restarted after a planned fault

    def __post_init__(self) -> None:
        if self.local_rank is None:
            object.__setattr__(self, "local_rank", self.rank)
