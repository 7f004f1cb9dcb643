"""Every setting, declared once: each is a RANKWISE_* variable and a --rankwise-* pytest option."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from rankwise._hardware import KINDS


class UsageError(ValueError):
    """A test or a setting asks for something that cannot be done."""


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text

    return parse


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and int(text) >= least):
            raise ValueError(f"a whole number, {least} or more")
        return int(text)

    return parse


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise ValueError("a positive number of seconds")
    return value


def flag(text: str) -> bool:
    return _choice("1", "true", "yes", "0", "false", "no")(text.lower()) in ("1", "true", "yes")


def _setting(default: Any, parse: Callable[[str], object], help: str | None = None) -> Any:
    """A setting without `help` passes between parts of rankwise and has no pytest option."""
    return field(default=default, metadata={"parse": parse, "help": help})


@dataclass(frozen=True)
class Settings:
    device: str = _setting("cpu", _choice(*KINDS), "hardware to run on: cpu, cuda or xpu")
    world_size: int = _setting(4, _whole(1), "ranks for tests that name no world size")
    seed: int = _setting(1234, _whole(0), "seed of every rank's random generators")
    timeout: float = _setting(300.0, seconds, "seconds that a test may take")
    startup_timeout: float = _setting(120.0, seconds, "seconds that ranks may take to import")
    slow: float = _setting(30.0, seconds, "seconds before a test is announced as SLOW")
    adopt: bool = _setting(False, flag, "also run tests built on PyTorch's own base classes")
    strict_leaks: bool = _setting(False, flag, "fail a test that leaves state behind")
    start_method: str = _setting(
        "fork", _choice("fork", "fresh"), "fork ranks from a template, or start fresh interpreters"
    )
    log_dir: str | None = _setting(None, os.path.abspath, "keep every rank's log in this folder")
    mpiexec: str | None = _setting(None, str, "command that starts MPI ranks, with its options")
    launcher: str = _setting("fork", _choice("fork", "mpi"))
    max_world_size: int | None = _setting(None, _whole(1))
    rerun: str | None = _setting(None, str)


def variable(name: str) -> str:
    return f"RANKWISE_{name.upper()}"


def option(name: str) -> str:
    return f"--rankwise-{name.replace('_', '-')}"


def load(options: Mapping[str, str]) -> Settings:
    """Settings from `options`, which are keyed by field name, and then from the environment."""
    values = {}
    for setting in fields(Settings):
        name = setting.name
        source = option(name) if name in options else variable(name)
        text = options.get(name, os.environ.get(source, "")).strip()
        if text:
            try:
                values[name] = setting.metadata["parse"](text)
            except ValueError as error:
                raise UsageError(f"{source} is {text!r}: it must be {error}") from None
    return Settings(**values)


_current: Settings | None = None


def current() -> Settings:
    global _current
    if _current is None:
        _current = load({})
    return _current


def use(settings: Settings | None) -> Settings | None:
    """Put `settings` in force and return the ones they replace."""
    global _current
    previous, _current = _current, settings
    return previous
