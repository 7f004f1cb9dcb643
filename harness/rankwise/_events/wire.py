"""Records as JSON, and a channel that carries them over a socket."""

import contextlib
import json
import socket
import struct
import threading
from collections import deque
from typing import Any

_LENGTH = struct.Struct("!I")
_TYPES: dict[str, type["Record"]] = {}


class Record:
    """Base of every frozen dataclass that crosses a process boundary."""

    def __init_subclass__(cls) -> None:
        if _TYPES.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"two records are named {cls.__name__}")


def _flatten(record: object) -> dict[str, Any]:
    if not isinstance(record, Record):
        raise TypeError(f"{type(record).__name__} cannot be sent to another process")
    return {"=": type(record).__name__, **vars(record)}


def _freeze(items: list[Any]) -> tuple[Any, ...]:
    return tuple([_freeze(item) if type(item) is list else item for item in items])


def _revive(fields: dict[str, Any]) -> Any:
    # The tag is "=" because no environment variable can have that name.
    name = fields.pop("=", None)
    if name is None:
        return fields
    # Every field was sent. As in pickle, __init__ is left out: a frozen one is slow.
    record = object.__new__(_TYPES[name])
    vars(record).update({key: _freeze(v) if type(v) is list else v for key, v in fields.items()})
    return record


encode = json.JSONEncoder(default=_flatten, separators=(",", ":")).encode
decode = json.JSONDecoder(object_hook=_revive).decode


def pack(record: Record) -> bytes:
    """A record as a channel sends it, for one that goes to many."""
    body = encode(record).encode("ascii")
    return _LENGTH.pack(len(body)) + body


class Channel:
    """One end of a stream of records. Any thread may send; one thread receives."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.ended = False
        self._buffer = bytearray()
        self._inbox: deque[Any] = deque()
        self._sending = threading.RLock()

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, record: Record | bytes) -> None:
        """Send to a peer that may be dead; its death is learnt from its exit, not from here."""
        data = record if isinstance(record, bytes) else pack(record)
        with self._sending, contextlib.suppress(BrokenPipeError, ConnectionResetError):
            self.connection.sendall(data, socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Wait for the next record. None means that the peer is gone."""
        while not self._inbox and not self.ended:
            self._read(0)
        return self._inbox.popleft() if self._inbox else None

    def drain(self, to_the_end: bool = True) -> list[Any]:
        """The records that have arrived, without waiting.

        A caller that will poll the socket again need not read `to_the_end`, which saves a call.
        """
        with contextlib.suppress(BlockingIOError):
            while not self.ended:
                self._read(socket.MSG_DONTWAIT)
                if not to_the_end:
                    break
        records = list(self._inbox)
        self._inbox.clear()
        return records

    def close(self) -> None:
        self.ended = True
        self.connection.close()

    def _read(self, flags: int) -> None:
        try:
            data = self.connection.recv(1 << 16, flags)
        except ConnectionResetError:
            data = b""
        self.ended = not data
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            self._inbox.append(decode(self._buffer[_LENGTH.size : end].decode("ascii")))
            del self._buffer[:end]


def attach(fd: int) -> Channel:
    """A channel on an inherited descriptor, deaf to `socket.setdefaulttimeout`."""
    connection = socket.socket(fileno=fd)
    connection.setblocking(True)
    connection.set_inheritable(False)
    return Channel(connection)


def pair() -> tuple[Channel, int]:
    """A channel, and the descriptor of its other end."""
    near, far = socket.socketpair()
    return attach(near.detach()), far.detach()
