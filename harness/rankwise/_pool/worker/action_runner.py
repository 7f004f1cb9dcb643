"""Runs one action: takes its devices, stages it, and watches buildbox-run."""

import math
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import Popen, TimeoutExpired
from threading import Event
from typing import Any

import psutil
from buildgrid._protos.build.bazel.remote.execution.v2 import remote_execution_pb2 as api
from buildgrid._protos.google.rpc import code_pb2, error_details_pb2
from buildgrid._protos.google.rpc.status_pb2 import Status

from rankwise._hardware.leases import lease

from .. import programs
from ..config import INSTANCE
from ..offers import Need
from . import runtimes
from .inputs import Inputs, MissingInput
from .sandbox import Sandbox

# The sandbox's root is the input root. One level down, no input can collide with /usr or /lib.
_INPUTS = "execroot"
_RUNTIMES = "/rankwise/runtimes"
# After a timeout, a test has this long to write its stacks, as under Bazel.
_GRACE_SECONDS = 15


class _Cancelled(Exception):
    pass


@dataclass(frozen=True)
class ActionRunner:
    name: str
    hardware: str
    inputs: Inputs
    sandbox: Sandbox
    runtimes: Path
    scratch: Path

    def run(self, action: Any, need: Need, commit: str, cancelled: Event) -> tuple[Any, Any]:
        """Returns a status, and the action's result if it has one."""

        def check() -> None:
            if cancelled.is_set():
                raise _Cancelled

        try:
            with ExitStack() as stack:
                directory = Path(tempfile.mkdtemp(dir=self.scratch))
                stack.callback(runtimes.remove, directory)
                devices: list[str] = []
                if need.devices:
                    # Other workers and local tests on this machine take the same leases.
                    devices = stack.enter_context(lease(self.hardware, need.devices, check))
                staged, options = self._stage(action, devices, commit, stack)
                check()
                status, result = self._execute(
                    staged, options, action.timeout, directory, cancelled
                )
                check()
                return status, result
        except _Cancelled:
            return Status(code=code_pb2.UNAVAILABLE, message=f"{self.name} is stopping"), None
        except MissingInput as error:
            # This is how the API asks the client to upload again.
            status = Status(code=code_pb2.FAILED_PRECONDITION, message=str(error))
            violation = {"type": "MISSING", "subject": error.subject}
            status.details.add().Pack(error_details_pb2.PreconditionFailure(violations=[violation]))
            return status, None

    def _stage(
        self, action: Any, devices: list[str], commit: str, stack: ExitStack
    ) -> tuple[Any, list[str]]:
        command = self.inputs.command(action)
        requested = {entry.name: entry.value for entry in command.environment_variables}
        environment = self.sandbox.environment(requested, devices) | {"RANKWISE_WORKER": self.name}
        if commit:
            environment.setdefault("RANKWISE_COMMIT", commit)
        options, root = self.sandbox.options(), action.input_root_digest
        archives = []

        def is_archive(digest: Any) -> bool:
            if digest.hash == requested.get("RANKWISE_RUNTIME_DIGEST"):
                archives.append(api.Digest(hash=digest.hash, size_bytes=digest.size_bytes))
                return True
            return False

        # The runtime is mounted unpacked, so staging its archive would only copy gigabytes.
        root = self.inputs.empty_files(root, is_archive)
        for archive in archives[:1]:
            unpacked = runtimes.unpacked(
                self.runtimes, archive.hash, partial(self.inputs.read, archive)
            )
            options.append(
                f"--ro-bind-mount={stack.enter_context(unpacked)}:{_RUNTIMES}/{archive.hash}"
            )
            environment["RANKWISE_RUNTIME_CACHE"] = _RUNTIMES
        root = self.inputs.put(api.Directory(directories=[{"name": _INPUTS, "digest": root}]))

        # Some properties would widen buildbox's sandbox.
        command.ClearField("platform")
        command.working_directory = f"{_INPUTS}/{command.working_directory}".rstrip("/")
        del command.environment_variables[:]
        for name, value in sorted(environment.items()):
            command.environment_variables.add(name=name, value=value)
        return api.Action(command_digest=self.inputs.put(command), input_root_digest=root), options

    def _execute(
        self, action: Any, options: list[str], timeout: Any, directory: Path, cancelled: Event
    ) -> tuple[Any, Any]:
        request, response, log = (directory / name for name in ("action", "result", "log"))
        request.write_bytes(action.SerializeToString())
        command = [
            programs.path("buildbox-run"),
            *(f"--remote={self.inputs.address}", f"--instance={INSTANCE}"),
            *(f"--action={request}", f"--action-result={response}"),
            # FUSE needs privileges, and leaves a dead mount behind a killed worker.
            *("--staging-mode=copy-or-link", "--log-level=warning", *options),
        ]
        with log.open("wb") as output:
            process = programs.start(command, stdout=output, stderr=output)
        try:
            timed_out = _watch(process, timeout.ToNanoseconds() / 1e9, cancelled)
        finally:
            process.kill()
            process.wait()
        result = None
        if process.returncode == 0:
            result = api.ActionResult.FromString(response.read_bytes())
            result.execution_metadata.worker = self.name
        if timed_out:
            return Status(code=code_pb2.DEADLINE_EXCEEDED, message="the action timed out"), result
        error_status = Path(f"{response}.error-status")
        if error_status.exists() and (status := Status.FromString(error_status.read_bytes())).code:
            if status.code == code_pb2.NOT_FOUND:
                raise MissingInput(action.input_root_digest)
            status.message = f"on {self.name}: {status.message}"
            return status, None
        if result is None and not cancelled.is_set():
            tail = log.read_text(errors="replace")[-2000:]
            raise OSError(f"buildbox-run exited with code {process.returncode}: {tail}")
        return Status(), result


def _watch(started: Popen[bytes], seconds: float, cancelled: Event) -> bool:
    """Waits for buildbox-run to exit or be cancelled. Returns whether time ran out."""
    runner = psutil.Process(started.pid)
    deadline, timed_out = math.inf, False
    while started.poll() is None:
        now = time.monotonic()
        if cancelled.is_set():
            _end([*_sandboxed(runner), runner])
        elif deadline == math.inf:
            # Fetching the inputs is not on the action's time.
            if seconds and _commands(runner):
                deadline = now + seconds
        elif now > deadline + _GRACE_SECONDS:
            # buildbox-run goes on to collect the outputs.
            _end(_sandboxed(runner))
        elif now > deadline and not timed_out:
            for process in _commands(runner):
                timed_out = True
                with suppress(psutil.Error):
                    process.terminate()
        with suppress(TimeoutExpired):
            started.wait(0.1)
    return timed_out


def _commands(runner: Any) -> list[Any]:
    """The action's command and any orphans: the children of bubblewrap's init process."""
    found = []
    for process in _sandboxed(runner):
        with suppress(psutil.Error):
            if process.name() != "bwrap" and psutil.Process(process.ppid()).name() == "bwrap":
                found.append(process)
    return found


def _sandboxed(runner: Any) -> list[Any]:
    with suppress(psutil.Error):
        return list(runner.children(recursive=True))
    return []


def _end(processes: list[Any]) -> None:
    """Kills the processes and waits for their end, since the next action gets their devices."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    for process in processes:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
