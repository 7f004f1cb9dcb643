"""What caused a failure, as data. Code that compares or locates failures reads only this.

Run records and bundles store these classes, so the rules of `_formats/schema.py` hold for them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class SourceLine:
    """One frame of a traceback or a stack."""

    file: str
    line: int
    function: str = ""
    code: str = ""
    quoted: bool = False  # it is from a traceback inside the error's message


@dataclass(frozen=True)
class InvolvedOperation:
    name: str
    group: str = ""
    number: int = 0
    backend: str = ""
    epoch: int = 0  # tells apart the groups that have had this name


@dataclass(frozen=True)
class CauseFacts:
    """The `kind` says what the `name` is.

    exception  A rank raised it. The name is its class.
    exit       A rank ended with a traceback, as by `sys.exit`. The name says how it ended.
    death      The same without a traceback, as by a signal.
    deadlock   If the awaited rank has left the test, the name says how.
    timeout    It has no name.
    mismatch   The name is one of `findings.ERRORS`.
    hazard     The name is one of `findings.HAZARDS`.
    runner     pytest's own process died. It has no name.
    other      Only the message is known, as for a failure outside the ranks.
    """

    kind: str = "other"
    name: str = ""
    during: str = ""  # the phase, or else the thread or subtest
    message: str = ""  # the first line of what the error said
    frames: tuple[SourceLine, ...] = ()  # the innermost first; the blamed rank's before the others'
    operations: tuple[InvolvedOperation, ...] = ()  # the blamed rank's, then the one opposite it
