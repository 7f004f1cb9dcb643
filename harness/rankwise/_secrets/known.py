"""The secrets that this process has met: in its variables, on its command line, or from others."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise._secrets import rules

TOPIC = "secret"  # the topic of the note in which a rank reports a secret


@dataclass(frozen=True)
class Secret:
    name: str  # of the variable that can supply it
    value: str
    is_given: bool = False  # the run began with it, so its name stands for no other value

    def label(self, spelt: str) -> str:
        """The label for one spelling of this secret.

        It has no digest if the name is enough, so a test keeps its history when its token is
        renewed.
        """
        if self.is_given and spelt in (self.value, rules.as_in_id(self.value)):
            return f"[redacted:{self.name}]"
        return f"[redacted:{self.name}:{_digest(spelt)}]"


_secrets: list[Secret] = []
_values: set[str] = set()
_listeners: list[Callable[[Secret], object]] = []


@functools.cache
def _digest(text: str) -> str:
    """A short, slow hash. It tells tests apart, but is of little use for guessing a password."""
    data = text.encode(errors="backslashreplace")
    return hashlib.pbkdf2_hmac("sha256", data, b"rankwise", 5000)[:3].hex()


def add(secret: Secret) -> None:
    if secret.value not in _values:
        _values.add(secret.value)
        _secrets.append(secret)
        for listener in _listeners:
            listener(secret)


def _add_given(pairs: Iterable[tuple[str, str]]) -> None:
    for name, value in pairs:
        taken = {secret.name for secret in _secrets}
        names = (name, *(f"{name}_{number}" for number in range(2, len(taken) + 2)))
        add(Secret(next(each for each in names if each not in taken), value, is_given=True))


def add_command(words: Sequence[str]) -> None:
    everything()  # variables come first: an option's value is best named after its variable
    _add_given(rules.in_command(words))


@functools.cache
def everything() -> Sequence[Secret]:
    """All known secrets, in a list that only grows. The first call reads variables and options."""
    variables = sorted(os.environ.items())
    # A conftest.py may have taken a token out of the environment, to keep it for itself.
    with contextlib.suppress(OSError):
        at_start = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        variables += [entry.partition("=")[::2] for entry in at_start]
    for name, value in variables:
        _add_given(rules.in_variable(name, value))
    _add_given(rules.in_command(sys.orig_argv))
    _watch()
    return _secrets


def hear(told: Mapping[str, str]) -> None:
    """Adds a secret that a rank has reported."""
    everything()  # or one that the run began with would be labelled as if a test had made it
    add(Secret(told["name"], told["value"]))


def listen(listener: Callable[[Secret], object]) -> None:
    """Tell `listener` of each secret that is met from here on."""
    _watch()
    _listeners.append(listener)


@functools.cache
def _watch() -> None:
    """A fixture's variable is gone by the time that a file is written, so note it as it is set.

    `os.environ` sets each variable through `os.putenv`. An audit hook would see that too, but it
    would slow down every `open`, `id` and import as well.
    """
    original = os.putenv

    def putenv(name: Any, value: Any, /) -> None:
        original(name, value)
        if name != b"PYTEST_CURRENT_TEST":
            for pair in rules.in_variable(os.fsdecode(name), os.fsdecode(value)):
                add(Secret(*pair))

    os.putenv = putenv


def supply(name: str, digest: str | None) -> str | None:
    """The text that a label stands for, if this process has it."""
    values = [secret.value for secret in everything() if secret.name == name]
    values += filter(None, [os.environ.get(name)])
    if not digest:
        return next(iter(values), None)
    spellings = (each for value in values for each in rules.spellings(value))
    return next((each for each in spellings if _digest(each) == digest), None)
