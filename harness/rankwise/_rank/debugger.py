"""`breakpoint()` in a rank: pdb, with the supervisor as its terminal."""

import pdb
from types import FrameType
from typing import Any, NoReturn, Protocol


class Terminal(Protocol):
    def prompt(self, text: str, asks: bool) -> str:
        """Show `text` and, if it `asks`, return the line that was typed."""

    def abandon(self) -> NoReturn:
        """End the test on every rank."""


class _Console:
    """The file that pdb reads and writes. Text is held back until it is whole."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._unsent = ""

    def write(self, text: str) -> None:
        self._unsent += text

    def flush(self) -> None:
        pass

    def readline(self, asks: bool = True) -> str:
        text, self._unsent = self._unsent, ""
        return self._terminal.prompt(text, asks)


class _Debugger(pdb.Pdb):
    def __init__(self, rank: int, terminal: Terminal) -> None:
        console: Any = _Console(terminal)
        super().__init__(stdin=console, stdout=console, nosigint=True)
        self._console = console
        self.prompt = f"(rank {rank} pdb) "
        self._terminal = terminal

    def postloop(self) -> None:
        self._console.readline(asks=False)

    def do_quit(self, argument: str) -> NoReturn:
        self._terminal.abandon()

    do_q = do_exit = do_EOF = do_quit  # type: ignore[assignment]


def stop_in(frame: FrameType, rank: int, terminal: Terminal) -> None:
    _Debugger(rank, terminal).set_trace(frame)
