"""Reads frames from the tracebacks and stacks that Python, pytest, faulthandler and py-spy print.

Text is all that is left of a frame in a dead process, a DataLoader worker or a JUnit file. Every
function here returns the innermost frame first.
"""

import re

from rankwise._events.causes import SourceLine

Frames = tuple[SourceLine, ...]

# pytest puts an E before each line of a message. Python puts a | before those of a group.
_PYTHON = re.compile(
    r'^(E?)[ |]*File "([^"\n]+)", line (\d{1,9}), in (.*)(?:\n\1[ |]+(?![ |]|File ")(.+))?',
    re.MULTILINE,
)
# pytest's long style marks the code before it names the place. Its short style has the code after.
_PYTEST = re.compile(r"^> +(.*)|^(\S+\.py):(\d{1,9}):(?: in .*\n +(.*))?", re.MULTILINE)
_SAMPLED = re.compile(
    r'File "([^"\n]+\.py)", line (\d{1,9})|(?<![^\s("\'])([^\s("\':]+\.py):(\d{1,9})'
)


def of_python(text: str) -> Frames:
    return tuple(
        SourceLine(file, int(line), function, code, quoted=bool(in_message))
        for in_message, file, line, function, code in reversed(_PYTHON.findall(text))
    )


def of_stack(text: str) -> Frames:
    """From a sample of a running process, which lists its innermost frame first."""
    return tuple(SourceLine(a or b, int(m or n)) for a, m, b, n in _SAMPLED.findall(text))


def of_failure(text: str) -> Frames:
    """From a failure's report, whichever of these programs wrote it."""
    frames = of_python(text)
    if not all(frame.quoted for frame in frames):
        return frames
    own, latest = [], ""
    for marked, file, line, code in _PYTEST.findall(text):
        if file:
            own.append(SourceLine(file, int(line), code=code or latest))
        latest = marked
    return (*frames, *reversed(own)) or of_stack(text)


def at(*places: str) -> Frames:
    """The frames for places of the form "file:line". Unknown places are empty, and are left out."""
    parts = (place.rpartition(":") for place in dict.fromkeys(places))
    return tuple(SourceLine(file, int(line)) for file, _, line in parts if line.isdecimal())
