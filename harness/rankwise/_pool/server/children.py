"""The programs that the server keeps running. None outlives it."""

import logging
import os
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from rankwise._settings import UsageError

from .. import programs

_RESTART_SECONDS = 3
_LOG_BYTES = 50 << 20


def limit_log(path: Path) -> None:
    if path.exists() and path.stat().st_size > _LOG_BYTES:
        os.truncate(path, 0)


@dataclass
class Child:
    name: str
    command: list[str]
    stop_signal: int = signal.SIGTERM
    last_signal: int = signal.SIGKILL
    _process: "subprocess.Popen[bytes]" = field(init=False)
    _started: float = field(init=False)

    @property
    def _log(self) -> Path:
        return Path(f"logs/{self.name}.log")

    def start(self, fresh_log: bool = True) -> "Child":
        if fresh_log:
            self._log.unlink(missing_ok=True)
        with self._log.open("ab") as log:
            self._process = programs.start(self.command, self.last_signal, stdout=log, stderr=log)
        self._started = time.monotonic()
        return self

    def require_alive(self) -> None:
        if self._process.poll() is not None:
            last = "\n".join(self._log.read_text(errors="replace").splitlines()[-10:])
            raise UsageError(f"{self.name} exited with code {self._process.returncode}:\n{last}")

    def tend(self) -> None:
        """Starts it again if it has died, and keeps its log from filling the disk."""
        if self._process.poll() is not None and time.monotonic() - self._started > _RESTART_SECONDS:
            logging.warning("%s exited with %s; restarting", self.name, self._process.returncode)
            self.start(fresh_log=False)
        limit_log(self._log)

    def stop(self) -> None:
        programs.stop(self._process, self.stop_signal)
