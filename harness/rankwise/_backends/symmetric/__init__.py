"""Symmetric memory on the CPU."""


def install() -> None:
    pass
