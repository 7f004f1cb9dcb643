"""What the warm processes and the latest run have used, and which of it has changed since.

States are compared by path, so a renamed folder, a retargeted link and an edit all look alike.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from rankwise._watch.noting import Kind, State, is_code, state_of

States = dict[tuple[Kind, str], State]


def present(uses: Iterable[tuple[Kind, str]]) -> States:
    return {use: state_of(*use) for use in uses}


def differences(then: States, now: States) -> set[str]:
    """The paths that differ. For a folder, those of the entries that came or went."""
    changed = set()
    for (kind, path), state in then.items():
        if (later := now.get((kind, path), state)) == state:
            continue
        if kind == "file" or state is None or later is None:
            changed.add(path)
        else:
            changed.update(os.path.join(path, str(name)) for name in {*state} ^ {*later})
    return changed


class Uses:
    """Reads the log that `noting` writes."""

    def __init__(self, log: str) -> None:
        self.lasting = {os.getpid()}  # the processes that outlive a run
        self.held: States = {}  # what those have read, so that only a new start can follow it
        self.used: States = {}  # what the latest run has read
        self.written: set[str] = set()  # by the latest run
        self.at_rest: States = {}  # all of those, as the run left them
        self._log = Path(log)

    def hold(self, kind: Kind, paths: Iterable[str]) -> None:
        for use in ((kind, os.path.abspath(path)) for path in paths):
            self.held.setdefault(use, self.used.get(use, state_of(*use)))

    def outdated(self) -> set[str]:
        return differences(self.held, present(self.held))

    def is_written(self, path: str) -> bool:
        return not self.written.isdisjoint(map(str, (path, *Path(path).parents)))

    def review(self) -> set[str]:
        """Take in the log, and return what others than the tests changed after it was read."""
        self.used, self.written = {}, set()
        held: States = {}
        for line in self._log.read_bytes().split(b"\n")[:-1]:
            pid, kind, path, *state = json.loads(line)
            if kind == "written":
                self.written.add(path)
            else:
                # Each run looks for modules anew, so a new file needs no new start.
                reads = held if pid in self.lasting and kind != "modules" else self.used
                reads.setdefault((kind, path), state[0] if state else state_of(kind, path))
        held = {use: state for use, state in held.items() if use not in self.held}
        self.held |= held
        code: States = {("file", path): None for path in self.written if is_code(path)}
        self.at_rest = present(self.held | self.used | code)
        # A library may fill a cache of its own as it is imported.
        self.accept(filter(self.is_written, differences(held, self.at_rest)))
        changed = differences(self.held, self.at_rest) | differences(self.used, self.at_rest)
        return {path for path in changed if not self.is_written(path)}

    def accept(self, paths: Iterable[str]) -> None:
        """Take the changes of these held files for part of the imports that read them."""
        for path in paths:
            for use in self.held.keys() & {("file", path), ("names", os.path.dirname(path))}:
                self.held[use] = self.at_rest.get(use)

    def begin_run(self) -> None:
        os.truncate(self._log, 0)


class RerunPolicy:
    """Tells a save during a run from a write by the tests that Python did not see.

    torch.save and subprocesses write unseen. To rerun for their files would never end, so a file
    that changes during every run is in the end taken for the tests' own.
    """

    _MOST = 2  # reruns in a row
    _MOST_FOR_CODE = 20  # someone who is typing saves during many runs in a row

    def __init__(self, count: int) -> None:
        self.count = count
        self._own: set[str] = set()
        self._contents: dict[str, bytes | None] = {}  # of the code that changed in the run before

    def _news(self, changed: set[str]) -> set[str]:
        # Code that each run generates comes out the same, and so leaves the verdict true.
        same = {path for path, content in self._contents.items() if content == _content(path)}
        return changed - self._own - same

    def reasons(self, changed: set[str]) -> set[str]:
        """Those of the paths that changed during a run which call for another."""
        news = self._news(changed)
        most = self._MOST_FOR_CODE if any(map(is_code, news)) else self._MOST
        return news if self.count < most else set()

    def conclude(self, changed: set[str]) -> tuple[set[str], set[str]]:
        """Return the reasons for another run, and the paths that are newly taken for the tests'."""
        reasons = self.reasons(changed)
        presumed = self._news(changed) - reasons
        self._contents = {path: _content(path) for path in changed if is_code(path)}
        self._own = (self._own & changed) | presumed
        self.count = self.count + 1 if reasons else 0
        return reasons, presumed

    def saved(self, paths: set[str]) -> None:
        """These changed between runs, so somebody else writes them too."""
        self._own -= paths


def _content(path: str) -> bytes | None:
    return Path(path).read_bytes() if os.path.isfile(path) else None
