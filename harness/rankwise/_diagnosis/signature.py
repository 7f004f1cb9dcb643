"""Tells whether two failures have the same cause, for a hunt and for the rerun of a bundle."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from rankwise._events.causes import CauseFacts

# What differs between two occurrences of one error's message.
_VARIES = re.compile(
    r"(?<![\w.])/[^\s'\":,)]+"  # paths
    r"|\b0x[0-9a-f]+|\b(?=[a-f]*\d)[0-9a-f]{8,}\b"  # addresses and hashes
    r"|\branks? [\d, -]*\d( \(and ranks? [\d, -]+\))?"
    r"|\b(nan|inf)\b|-?\d+\.?\d*(e[-+]?\d+)?"
)
_QUOTED = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")""")
_RAISED = ("exception", "exit", "other")  # the kinds whose frames are a traceback
_SAMPLED = ("death", "deadlock", "timeout")  # their frames are snapshots, and differ between runs


@dataclass(frozen=True)
class FailureSignature:
    """What stays when a failure recurs: not the rank that lost the race, nor what it saw.

    Two are equal if their failures, in the same sources, have one cause.
    """

    kind: str
    error: str  # the class of a rank's exception, or else the `words`
    route: tuple[tuple[str, int], ...]  # every line that led to it
    words: str = field(compare=False)
    statement: tuple[str, ...] = field(compare=False)  # the one that raised it, as text

    def recurs_as(self, other: "FailureSignature") -> bool:
        """Equality for sources that may have been edited, or a torch that may be another.

        Lines move then, so that only the last statement is known, and the words must vouch for it.
        """
        return (self.kind, self.words, self.statement) == (other.kind, other.words, other.statement)


def signature(facts: CauseFacts, redact: Callable[[str], str] = str) -> FailureSignature:
    """`redact` takes secrets out, since a stored failure lacks those that a new one has."""
    frames = () if facts.kind in _SAMPLED else facts.frames
    route = tuple((os.path.basename(frame.file), frame.line) for frame in frames)
    statement: tuple[str, ...] = ()
    if frames and facts.kind in _RAISED:
        statement = route[0][0], frames[0].function, redact(frames[0].code)
    # A version 1 bundle does not say which operation a hazard was about.
    operations = [each.name for each in facts.operations if facts.kind != "hazard"]
    words = redact(": ".join(filter(None, (facts.during, facts.name, facts.message, *operations))))
    if statement and ("AssertionError" in words or words.startswith("assert ")):
        words = _QUOTED.sub("#", words)  # what it compared; other errors quote a name
    words = "".join(_VARIES.sub("#", words).split())
    by_class = facts.kind == "exception" and frames and facts.name
    return FailureSignature(facts.kind, by_class or words, route, words, statement)
