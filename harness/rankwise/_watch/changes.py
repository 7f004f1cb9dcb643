"""Waits for a save: of code anywhere in the project, or of anything that the last run used."""

import contextlib
import glob
import importlib.util
import os
import queue
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import watchfiles

from rankwise._bundles.opened import is_installed
from rankwise._watch.noting import is_code
from rankwise._watch.uses import States, differences, present

_QUIET = 10  # milliseconds without a change, after which a save is taken to be whole
_POLL = 0.05  # seconds between two looks at the files that were used
_POLL_INSTALLED = 1  # the same for installed files, of which there are thousands
_IDLE = 20  # a pause is at least this many times as long as the look before it


class Saves:
    """Hears of saved code from the kernel. That is prompt, and covers what subprocesses read."""

    def __init__(self) -> None:
        self._saved: queue.SimpleQueue[set[str] | Exception] = queue.SimpleQueue()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._folders: set[Path] = set()

    def follow(self, folders: Iterable[Path]) -> None:
        """From now on, also notice saves in `folders`."""
        new = {folder for folder in folders if folder.is_dir()} - self._folders
        new = {each for each in new if not (new | self._folders) & set(each.parents)}
        if new:
            self._folders |= new
            ready = threading.Event()
            self._threads.append(threading.Thread(target=self._listen, args=(new, ready)))
            self._threads[-1].start()
            ready.wait()

    def _listen(self, folders: set[Path], ready: threading.Event) -> None:
        try:
            for changes in watchfiles.watch(
                *folders,
                watch_filter=lambda _, path: is_code(path),
                step=_QUIET,
                stop_event=self._stop,
                ignore_permission_denied=True,
                rust_timeout=100,
                yield_on_timeout=True,  # the first shows that it is listening
            ):
                ready.set()
                if changes:
                    self._saved.put({path for _, path in changes})
        except Exception as error:
            self._saved.put(error)
        finally:
            ready.set()

    def unused(self, known: States, seconds: float = 0) -> set[str]:
        """Waits up to `seconds` for a save. Returns the newly saved files that `known` lacks."""
        saved: set[str] = set()
        with contextlib.suppress(queue.Empty):
            while True:
                if isinstance(news := self._saved.get(timeout=0 if saved else seconds), Exception):
                    raise news
                saved |= news
        return {path for path in saved if ("file", path) not in known}

    def next(self, known: States) -> set[str]:
        """Wait until something differs from `known`, or other code is saved."""
        near = [use for use in known if not is_installed(f"{use[1]}/")]
        pause, looked_at_all = _POLL, time.monotonic()
        while True:
            saved = self.unused(known, pause)
            began = time.monotonic()
            changed = differences(known, present(near))
            pause = max(_POLL, _IDLE * (time.monotonic() - began))
            if not changed and began > looked_at_all + _POLL_INSTALLED:
                changed, looked_at_all = differences(known, present(known)), began
            if changed and not saved:
                saved = self.unused(known, _QUIET / 1000)  # an editor may be halfway through
            if saved or changed:
                return saved | changed

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()


def forget_bytecode(sources: Iterable[str]) -> None:
    """Deletes the sources' bytecode. A save during compilation leaves some that only looks new."""
    for source in (path for path in sources if path.endswith(".py")):
        folder = os.path.dirname(importlib.util.cache_from_source(source))
        for cached in Path(folder).glob(f"{glob.escape(Path(source).stem)}.*.pyc"):
            with contextlib.suppress(OSError):
                cached.unlink()
