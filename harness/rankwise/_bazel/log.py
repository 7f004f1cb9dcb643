"""Passes pytest's output on to Bazel's test.log, with the secrets cut out.

The monitor does this, so what pytest printed just before a crash or a hang still arrives. Output is
passed on as it comes, because Bazel's SIGKILL would take with it whatever the monitor still held.
"""

import os
import select
import sys

from .. import _secrets
from .._formats import run_record
from . import scratch

_QUIET_SECONDS = 0.05
_WHOLE_PIPE = 1 << 20


class Log:
    def __init__(self, records: int) -> None:
        """`records` is the scratch file of the run record, which has only its header so far."""
        self._reader, self._writer = os.pipe()
        self._records, self._header = records, scratch.read(records)
        self._records_read = len(self._header)
        self._held = b""

    def redirect(self) -> None:
        """Call this in the process that runs pytest."""
        for descriptor in (1, 2):
            os.dup2(self._writer, descriptor)
        os.close(self._reader)
        os.close(self._writer)

    def pass_on(self, is_last: bool = False) -> None:
        """Waits a moment for output. An unfinished line may end in half a secret, so it is held
        until it is finished or the output pauses.
        """
        has_more = select.select([self._reader], [], [], 0 if is_last else _QUIET_SECONDS)[0]
        if has_more:
            self._held += os.read(self._reader, _WHOLE_PIPE)
        end = self._held.rfind(b"\n") + 1 if has_more and not is_last else len(self._held)
        ready, self._held = self._held[:end], self._held[end:]
        if ready:
            self._learn_secrets()
            sys.stdout.buffer.write(os.fsencode(_secrets.cut(os.fsdecode(ready))))
            sys.stdout.buffer.flush()

    def _learn_secrets(self) -> None:
        """pytest records each secret that a test sets, and parsing the line makes it known here."""
        new = scratch.read(self._records, self._records_read)
        self._records_read += new.rfind(b"\n") + 1
        run_record.parse([self._header, *new.splitlines(keepends=True)])
