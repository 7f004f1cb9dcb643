"""The checks of `rankwise doctor`. Those that import torch run in a process of their own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    topic: str
    works: bool
    detail: str
    cure: str = ""
