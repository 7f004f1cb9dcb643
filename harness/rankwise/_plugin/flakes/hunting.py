"""What the hunts for races and for crashes share."""

import math
import os
import time
from pathlib import Path
from typing import Any

import pytest

from rankwise._plugin.flakes.reruns import Attempt


class HuntProgress:
    def __init__(self, config: pytest.Config) -> None:
        self._terminal: Any = config.pluginmanager.get_plugin("terminalreporter")
        self._shown_at = -math.inf

    def say(self, text: str, passing: bool = False) -> None:
        """A `passing` line is replaced by the next on a terminal, and rare elsewhere."""
        if self._terminal.isatty():
            end = "\n" if text and not passing else ""
            self._terminal.write(f"\r\x1b[K{text}{end}", flush=True)
        elif text and not (passing and time.monotonic() < self._shown_at + 5):
            self._shown_at = time.monotonic()
            self._terminal.write(f"{text}\n", flush=True)


def discard(attempt: Attempt) -> None:
    if attempt.bundle:
        Path(attempt.bundle).unlink(missing_ok=True)


def bundle_name(attempt: Attempt) -> str | None:
    """Under Bazel the path lies in a sandbox or on a worker, and the command says where it went."""
    inside = attempt.bundle and "TEST_UNDECLARED_OUTPUTS_DIR" in os.environ
    return os.path.basename(str(attempt.bundle)) if inside else attempt.bundle
