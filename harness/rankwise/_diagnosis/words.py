"""Small pieces of wording that every kind of cause shares."""

import itertools
import signal
from collections.abc import Iterable, Sequence


def numbers(values: Iterable[int]) -> str:
    """Such as "0, 2-5"."""
    parts: list[str] = []
    for _, run in itertools.groupby(enumerate(sorted(values)), lambda pair: pair[1] - pair[0]):
        found = [value for _, value in run]
        parts += [f"{found[0]}-{found[-1]}"] if len(found) > 2 else map(str, found)
    return ", ".join(parts)


def ranks(values: Iterable[int]) -> str:
    found = set(values)
    return f"{'rank' if len(found) == 1 else 'ranks'} {numbers(found)}"


def subject(values: Sequence[int]) -> str:
    """Names the first rank alone, so that a reader or a script always has one to start from."""
    return f"rank {values[0]}" + (f" (and {ranks(values[1:])})" if values[1:] else "")


def tie(*sides: Iterable[int]) -> str:
    """Ends a headline whose first rank is no likelier to be wrong than the others."""
    named = [ranks(side) for side in sides]
    return f" (a tie: {' against '.join(named)})" if named[1:] else f" (a tie among {named[0]})"


def ending(code: int | None) -> str:
    if code is None:
        return "was lost when the process that started it died"
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


def first_line(text: str, limit: int = 300) -> str:
    line = next((line.strip() for line in text.splitlines() if line.strip()), "")
    return line if len(line) <= limit else line[:limit] + " ..."


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header. Columns that are empty beneath it are left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = (max(map(len, column)) for column in columns)
    padded = [[cell.ljust(n) for cell in column] for column, n in zip(columns, widths, strict=True)]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))
