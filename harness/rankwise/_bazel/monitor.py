"""The parent process: it keeps Bazel's protocol, whatever becomes of pytest."""

import ctypes
import faulthandler
import io
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from .. import _origin, _secrets, _settings
from .._formats import run_record, schema
from .._formats.properties import BUNDLE
from . import junit, scratch, shared_memory, verdict
from .log import Log

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_DUMP_STACKS = signal.SIGRTMIN + 9
_PR_SET_PDEATHSIG = 1
# After SIGTERM, Bazel waits 15 s by default before SIGKILL, and other executors may wait less.
_FIRST_REPORT_SECONDS = 0.5
_GRACE_SECONDS = 12


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    sources, arguments = argv[:split], argv[split + 1 :]
    if not sources:
        sys.exit("usage: python -m rankwise._bazel SOURCE... [-- PYTEST_ARGUMENT...]")
    # Taken out of the environment: a test's own subprocess must not answer Bazel for us.
    xml = os.environ.pop("XML_OUTPUT_FILE", None)
    premature_exit = os.environ.pop("TEST_PREMATURE_EXIT_FILE", None)
    for path in filter(None, [premature_exit, os.environ.get("TEST_SHARD_STATUS_FILE")]):
        Path(path).touch()

    started, parent = time.monotonic(), os.getpid()
    settings, records, stacks = _load_settings(arguments), scratch.create(), scratch.create()
    if settings.device == "cpu" or settings.simulate:  # real devices are leased in /dev/shm
        shared_memory.separate()
    header = schema.Header(schema.now(), settings.device, simulated=settings.simulate)
    writer = run_record.RecordWriter(records, header, private=True)
    first_shard = int(os.environ.get("TEST_SHARD_INDEX") or 0) == 0
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_STOP_SIGNALS, _DUMP_STACKS})
    log = Log(records)
    child = os.fork()
    if child == 0:
        _die_with(parent)
        log.redirect()
        faulthandler.register(_DUMP_STACKS, stacks)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return _run_pytest(writer, settings, sources, arguments)
    header = schema.with_origin(header, _origin.here(_origin.checkout_of(Path(sources[0]))))

    def report(exit_code: int | None, stopped: bool) -> bool:
        record = run_record.parse(io.BytesIO(scratch.read(records)))
        stack = scratch.read_text(stacks) if stopped else None
        run = verdict.judge(record, exit_code, stack, time.time(), first_shard)
        cut_short = [test for test in run.tests if test.cut_short]
        if exit_code is not None:
            _bundle_crashes(cut_short, settings, arguments)
        if xml:
            name = os.environ.get("TEST_TARGET", "rankwise")
            junit.write(run, header, name, time.monotonic() - started, xml)
        if exit_code is None:
            return False
        for cause in [*run.errors, *(test.causes[-1] for test in cut_short)]:
            text = f"\nrankwise: {cause.summary}\n{cause.detail}".rstrip()
            print(_secrets.cut(text), file=sys.stderr)
        if record.infrastructure and (path := os.environ.get("TEST_INFRASTRUCTURE_FAILURE_FILE")):
            why = " ".join(_secrets.cut(record.infrastructure[0]).split())
            Path(path).write_text(f"rankwise\n{why}\n", "utf-8", errors="backslashreplace")
        if premature_exit and (record.exit_code is not None or stopped):
            Path(premature_exit).unlink(missing_ok=True)
        return not run.is_red

    exit_code, stopped = _wait(child, log, on_slow_stop=lambda: report(None, True))
    log.pass_on(is_last=True)
    return 0 if report(exit_code, stopped) else 1


def _load_settings(arguments: list[str]) -> _settings.Settings:
    """The run's settings, with Bazel's seed and its folder for outputs as defaults."""
    if seed := os.environ.get("TEST_RANDOM_SEED"):
        os.environ.setdefault("RANKWISE_SEED", seed)
    if outputs := os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
        os.environ.setdefault("RANKWISE_LOG_DIR", outputs)
    try:
        return _settings.load(_settings.given_in(arguments))
    except _settings.UsageError:  # pytest will refuse it, with the reason
        return _settings.Settings()


def _bundle_crashes(
    tests: list[verdict.JudgedTest], settings: _settings.Settings, arguments: list[str]
) -> None:
    """A test that killed or hung pytest itself had nobody to write its bundle."""
    outputs = os.environ.get("TEST_UNDECLARED_OUTPUTS_DIR")
    for test in tests:
        if outputs and BUNDLE not in dict(test.properties):
            from .._bundles.capture import bundle_crash

            _settings.use(settings)
            if path := bundle_crash(outputs, test.node_id, test.causes[-1], arguments):
                test.properties.append((BUNDLE, path))


def _run_pytest(
    writer: run_record.RecordWriter,
    settings: _settings.Settings,
    sources: list[str],
    arguments: list[str],
) -> int:
    from . import session

    writer.claim()
    exit_code = session.run(writer, settings, sources, arguments)
    writer.finish(exit_code)
    return exit_code


def _die_with(parent: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def _wait(child: int, log: Log, on_slow_stop: Callable[[], object]) -> tuple[int, bool]:
    """Returns the child's exit code, and whether we were told to stop."""
    while not signal.sigpending() & _STOP_SIGNALS:
        if (exit_code := _reap(child, log, 0)) is not None:
            return exit_code, bool(signal.sigpending() & _STOP_SIGNALS)
    # faulthandler answers from C, so this works on a test that never returns to the interpreter.
    os.kill(child, _DUMP_STACKS)
    os.kill(child, signal.SIGTERM)
    if (exit_code := _reap(child, log, _FIRST_REPORT_SECONDS)) is None:
        on_slow_stop()
        exit_code = _reap(child, log, _GRACE_SECONDS)
    if exit_code is None:
        os.kill(child, signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return exit_code, True


def _reap(child: int, log: Log, seconds: float) -> int | None:
    deadline = time.monotonic() + seconds
    while True:
        log.pass_on()
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)
        if time.monotonic() >= deadline:
            return None
