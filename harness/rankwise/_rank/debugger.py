"""`breakpoint()` in a rank: pdb, with the supervisor as its terminal."""

import pdb
from types import FrameType
from typing import Any, NoReturn

from rankwise._rank.member import Member


class _Console:
    """The file that pdb reads and writes. Text is held back until it is whole."""

    def __init__(self, member: Member) -> None:
        self._member = member
        self._unsent = ""

    def write(self, text: str) -> None:
        self._unsent += text

    def flush(self) -> None:
        pass

    def readline(self, asks: bool = True) -> str:
        text, self._unsent = self._unsent, ""
        return self._member.prompt(text, asks)


class _Debugger(pdb.Pdb):
    def __init__(self, member: Member) -> None:
        console: Any = _Console(member)
        super().__init__(stdin=console, stdout=console, nosigint=True)
        self._console = console
        self.prompt = f"(rank {member.spec.rank} pdb) "
        self._member = member

    def postloop(self) -> None:
        self._console.readline(asks=False)

    def do_quit(self, argument: str) -> NoReturn:
        self._member.abandon()

    do_q = do_exit = do_EOF = do_quit  # type: ignore[assignment]


def stop_in(frame: FrameType, member: Member) -> None:
    _Debugger(member).set_trace(frame)
