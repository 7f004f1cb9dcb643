"""The record that the pytest process leaves for its parent."""

from __future__ import annotations

import fcntl
import json
import os
import tempfile
import time
from dataclasses import dataclass, field
from typing import Any


def scratch_file() -> int:
    """Returns an append-only file without a name, shared with any process forked later."""
    descriptor, path = tempfile.mkstemp()
    os.unlink(path)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)
    return descriptor


def read_text(descriptor: int) -> str:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")


@dataclass
class Problem:
    """`failure` is a test that failed; `error` is everything else that is red."""

    tag: str
    message: str
    details: str = ""


@dataclass
class Case:
    node_id: str
    started: float | None = None
    ended: float | None = None
    ran: bool = False
    skip_reason: str | None = None
    problems: list[Problem] = field(default_factory=list)
    properties: list[tuple[str, str]] = field(default_factory=list)
    output: str = ""

    @property
    def is_skipped(self) -> bool:
        return not self.problems and not self.ran and self.skip_reason is not None


@dataclass
class Run:
    """A journal, read back."""

    cases: dict[str, Case] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    infrastructure: list[str] = field(default_factory=list)
    may_run_nothing: bool = False
    stack_at_termination: str = ""
    interrupted: list[Case] = field(default_factory=list)
    finished: bool = False

    def case(self, node_id: str) -> Case:
        return self.cases.setdefault(node_id, Case(node_id))

    def unfinished(self) -> list[Case]:
        return [case for case in self.cases.values() if case.started and not case.ended]


class Journal:
    def __init__(self) -> None:
        self._file = scratch_file()
        self._writer: int | None = None

    def claim(self) -> None:
        """Makes this process the only writer: a test's forked child cannot speak for it."""
        self._writer = os.getpid()

    @property
    def is_ours(self) -> bool:
        return self._writer == os.getpid()

    def write(self, event: str, **fields: object) -> None:
        if self.is_ours:
            line = json.dumps({"event": event, "time": time.monotonic(), **fields})
            os.write(self._file, f"{line}\n".encode())

    def replay(self) -> Run:
        run = Run()
        # The text after the last newline is empty, or a line that is still being written.
        for line in read_text(self._file).split("\n")[:-1]:
            _apply(run, json.loads(line))
        return run


def _apply(run: Run, record: dict[str, Any]) -> None:
    match record["event"]:
        case "selected":
            run.may_run_nothing = record["may_run_nothing"]
            for node_id in record["tests"]:
                run.case(node_id)
        case "started":
            run.case(record["test"]).started = record["time"]
            run.case(record["test"]).ended = None
        case "ended":
            run.case(record["test"]).ended = record["time"]
        case "ran":
            run.case(record["test"]).ran = True
        case "skipped":
            run.case(record["test"]).skip_reason = record["reason"]
        case "properties":
            run.case(record["test"]).properties += map(tuple, record["pairs"])
        case "output":
            run.case(record["test"]).output = record["text"]
        case "problem":
            owner = run.case(record["test"]) if "test" in record else run
            owner.problems.append(Problem(record["tag"], record["message"], record["details"]))
        case "infrastructure":
            run.infrastructure.append(record["message"])
        case "terminated":
            run.stack_at_termination = record["stack"]
            run.interrupted = run.unfinished()
        case "finished":
            run.finished = True
        case unknown:
            raise ValueError(f"unknown journal event {unknown!r}")
