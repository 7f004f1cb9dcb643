"""A run record as a file: JSON lines, written as things happen, so a killed run leaves one too."""

import json
import os
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from time import time  # by name, as a test may mock time.time
from typing import Any

from rankwise import _secrets
from rankwise._formats import migration, schema
from rankwise._formats.schema import FailedPhase, Header, Malformed, Result, StoredCause
from rankwise._secrets import known
from rankwise._settings import UsageError


@dataclass
class RunRecord:
    header: Header
    selected: list[str] = field(default_factory=list)
    deselected: list[str] = field(default_factory=list)  # the rest of the files that it collected
    results: list[Result] = field(default_factory=list)
    exit_code: int | None = None  # None if the run never finished
    running: dict[str, float] = field(default_factory=dict)  # tests without a result, since when
    failed_phases: list[FailedPhase] = field(default_factory=list)
    errors: list[StoredCause] = field(default_factory=list)  # failures of the run, not of a test
    infrastructure: list[str] = field(default_factory=list)  # what was the machine's fault
    may_run_nothing: bool = False  # another shard proves that the target tested something
    interrupted: dict[str, float] = field(default_factory=dict)  # `running`, when told to stop
    stack_at_termination: str = ""


def is_record(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"rankwise-record"' in file.read(100)


def create(path: Path) -> int:
    """An empty file for a `RecordWriter`, in place of any earlier record."""
    if path.is_file() and path.stat().st_size and not is_record(path):
        raise UsageError(f"{path} exists and is not a run record; name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)


class RecordWriter:
    """Only one process writes: a test's forked child cannot speak for its parent."""

    def __init__(self, descriptor: int, header: Header, private: bool = False) -> None:
        """A `private` record is never stored. It keeps secrets, and tells its reader of them."""
        self.header, self._descriptor, self._is_private = header, descriptor, private
        self._ids: dict[str, str] = {}
        self._secrets_at_start = len(known.everything())
        self.claim()
        self._write(schema.stamp("record") | self._clean(schema.dump(header)))
        if private:
            known.listen(lambda secret: self._write({"secret": astuple(secret)}))

    @property
    def needs_copying(self) -> bool:
        """Whether a secret came to light after some lines were written, which may hold it."""
        return self.is_ours and len(known.everything()) > self._secrets_at_start

    def _id(self, test: str) -> str:
        """A test keeps the id that it was first given, or its lines would be those of two tests."""
        if test not in self._ids:
            self._ids[test] = test if self._is_private else _secrets.label_id(test)
        return self._ids[test]

    def claim(self) -> None:
        self._pid = os.getpid()

    @property
    def is_ours(self) -> bool:
        return self._pid == os.getpid()

    def _clean(self, data: Any) -> Any:
        return data if self._is_private else _secrets.cut_data(data)

    def _about(self, event: FailedPhase | Result) -> dict[str, Any]:
        return {**self._clean(schema.dump(event) | {"test": ""}), "test": self._id(event.test)}

    def _write(self, line: dict[str, Any]) -> None:
        data = f"{json.dumps(line)}\n".encode()
        while data and self.is_ours:
            data = data[os.write(self._descriptor, data) :]

    def select(self, tests: Iterable[str]) -> None:
        self._write({"selected": list(map(self._id, tests))})

    def deselect(self, tests: Iterable[str]) -> None:
        self._write({"deselected": list(map(self._id, tests))})

    def allow_running_nothing(self) -> None:
        self._write({"may_run_nothing": True})

    def start(self, test: str) -> None:
        self._write({"started": self._id(test), "at": time()})

    def fail(self, phase: FailedPhase) -> None:
        self._write({"failed": self._about(phase)})

    def add(self, result: Result) -> None:
        self._write({"result": self._about(result)})

    def error(self, summary: str, detail: str = "") -> None:
        self._write({"error": self._clean(schema.dump(StoredCause(summary, detail)))})

    def blame_infrastructure(self, message: str) -> None:
        self._write({"infrastructure": self._clean(message)})

    def terminate(self, stack: str) -> None:
        self._write({"terminated": self._clean(stack)})

    def finish(self, exit_code: int) -> None:
        self._write({"exit_code": exit_code})


def copy(source: Path, target: Path) -> None:
    """Copy a record, without the secrets that this process knows. It may be copied onto itself."""
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    with source.open("rb") as lines, partial.open("w") as output:
        for line in lines:
            if line.endswith(b"\n"):
                print(json.dumps(_secrets.cut_data(json.loads(line))), file=output)
    partial.replace(target)


def read(path: Path) -> RunRecord:
    try:
        with path.open("rb") as file:
            return parse(file)
    except Malformed as error:
        raise UsageError(f"cannot read {path}, {error}") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def parse(lines: Iterable[bytes]) -> RunRecord:
    number, rest = 1, iter(lines)
    try:
        first = json.loads(next(rest, b""))
        version = schema.check_stamp("record", first)
        record = RunRecord(schema.load(Header, first))
        for line in rest:
            number += 1
            if line.endswith(b"\n"):  # or else the run was killed while writing it
                _take(record, json.loads(line.decode()))
    except (ValueError, RecursionError) as error:
        why = error if isinstance(error, Malformed) else "it is not JSON"
        raise Malformed(f"line {number}: {why}") from None
    if version == 1:
        record.results = list(map(migration.result, record.results))
        record.errors = list(map(migration.cause, record.errors))
        record.failed_phases = [
            replace(each, cause=migration.cause(each.cause)) for each in record.failed_phases
        ]
    return record


def _take(record: RunRecord, line: object) -> None:
    match line:
        case {"result": result}:
            record.results.append(schema.load(Result, result))
            record.running.pop(record.results[-1].test, None)
        case {"started": str(test), "at": float(at)}:
            record.running[test] = at
        case {"selected": list(tests)}:
            record.selected = [str(test) for test in tests]
        case {"deselected": list(tests)}:
            record.deselected = [str(test) for test in tests]
        case {"may_run_nothing": True}:
            record.may_run_nothing = True
        case {"failed": phase}:
            record.failed_phases.append(schema.load(FailedPhase, phase))
        case {"error": cause}:
            record.errors.append(schema.load(StoredCause, cause))
        case {"infrastructure": str(message)}:
            record.infrastructure.append(message)
        case {"terminated": str(stack)}:
            record.interrupted, record.stack_at_termination = dict(record.running), stack
        case {"secret": [str(name), str(value), bool(is_given)]}:
            known.add(known.Secret(name, value, is_given))
        case {"exit_code": int(code)}:
            record.exit_code = code
