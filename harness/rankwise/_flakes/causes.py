"""Tells whether two failures have the same cause."""

import re

_RANKS = re.compile(r" \(and ranks? [-\d, ]+\)|(?<=\brank)s? [-\d, ]*\d")
_VARYING = re.compile(r"/\S+|0x[0-9a-f]+|-?\d[\d.e+-]*")
_RAISED = re.compile(r"rank\b[^:]* failed[^:]*: (\w+)")
_FRAME = re.compile(r'File "([^"]+)", line (\d+), in')


def signature(summary: str, detail: str = "") -> tuple[object, ...]:
    """What stays the same from run to run: not the rank that lost the race, nor what it saw."""
    if (raised := _RAISED.match(summary)) and (frames := _FRAME.findall(detail)):
        return (raised[1], *frames)
    return (_VARYING.sub("#", _RANKS.sub("", summary)),)
