"""The loop of a process that starts children on request and reports how they end.

A request is a JSON datagram with descriptors. The first is the request's handle: the fork server
answers on it, takes signal numbers from it, and kills the child when it closes. Signals go through
the fork server because only a parent can be sure that a pid has not been reused.

The keeper imports this, so it uses the standard library alone.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from rankwise._launch import tree

Request = dict[str, Any]
Spawned = tuple[Request, list[int]]

# After this many forks, small pages have cost about as much as `tree.gather_pages` will. The
# earlier forks keep the small pages alive, so a template that expects hundreds gathers at once.
gathers_at = 17


class ForkServer:
    def __init__(self, control: int, parent: int | None = None) -> None:
        self._control = socket.socket(fileno=control)
        self._control.setblocking(True)
        self._control.set_inheritable(False)
        self._parent = parent
        self._handles: dict[int, socket.socket] = {}
        self._wake, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._stopping = self._answering = self._terminated = False
        self._forks = 0
        tree.adopt_orphans()

    def serve(self, answer: Callable[[Request], object] = lambda _: None) -> Spawned | None:
        """Like fork, this returns in each new child, with its request and descriptors.

        In the fork server it returns None, once the runner is gone and no descendant is left.
        Requests other than "spawn" and "sweep" go to `answer`.
        """
        self._handlers = {
            signal.SIGCHLD: signal.signal(signal.SIGCHLD, lambda *_: None),
            signal.SIGTERM: signal.signal(signal.SIGTERM, self._terminate),
        }
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        while not (self._stopping or (self._terminated and not self._handles)):
            ready = self._wait()
            self._reap()
            for pid, handle in list(self._handles.items()):
                if handle.fileno() in ready:
                    self._relay(pid, handle)
            if self._parent in ready:
                break
            if self._control.fileno() in ready and (spawned := self._accept(answer)):
                return spawned
        tree.end_descendants(self._reap)
        return None

    def _terminate(self, *_: object) -> None:
        """A scheduler sends SIGTERM to every process of a job, and then gives them time.

        So a template stays for as long as its ranks do, and the keeper for as long as the runner.
        """
        self._terminated = self._parent is None
        if self._answering:  # imports for tests that will never run: do not wait for them
            self._answering = False
            raise KeyboardInterrupt

    def _wait(self) -> set[int]:
        poll = select.poll()
        for source in (self._control, self._wake, self._parent, *self._handles.values()):
            if source is not None:
                poll.register(source, select.POLLIN)
        ready = {fd for fd, _ in poll.poll()}
        if self._wake in ready:
            os.read(self._wake, 4096)
        return ready

    def _accept(self, answer: Callable[[Request], object]) -> Spawned | None:
        data, fds, _, _ = socket.recv_fds(self._control, 1 << 16, 16)
        if not data:
            self._stopping = True
            return None
        request = json.loads(data)
        handle = socket.socket(fileno=fds.pop(0))
        handle.setblocking(True)
        handle.set_inheritable(False)
        if request["do"] == "spawn":
            return self._spawn(request, handle, fds)
        with handle:
            if request["do"] == "sweep":
                tree.end_descendants(self._reap, spared=self._handles)
            else:
                with contextlib.suppress(KeyboardInterrupt):
                    self._answering = True
                    _tell(handle, answer=answer(request))
                    self._answering = False
                self._forks = 0  # there are new pages to gather
        return None

    def _spawn(self, request: Request, handle: socket.socket, fds: list[int]) -> Spawned | None:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        tree.flush_c_streams()
        self._forks += 1
        if self._forks == gathers_at:
            tree.gather_pages()
        # Held back so that a signal for the new child never meets the fork server's handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._handlers)
        try:
            pid = os.fork()
            if pid == 0:
                handle.close()
                self._leave(request["log"])
                return request, fds
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for fd in fds:
            os.close(fd)
        self._handles[pid] = handle
        _tell(handle, pid=pid)
        return None

    def _leave(self, log: str) -> None:
        """In a new child, drop all that belongs to the fork server."""
        tree.die_with_parent()
        tree.adopt_orphans()
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for connection in (self._control, *self._handles.values()):
            connection.close()
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        for fd in (output, self._wake, self._waker, self._parent):
            if fd is not None:
                os.close(fd)

    def _relay(self, pid: int, handle: socket.socket) -> None:
        try:
            data = handle.recv(16)
        except ConnectionResetError:
            data = b""
        os.kill(pid, int(data) if data else signal.SIGKILL)
        if not data:
            self._handles.pop(pid).close()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                tree.remove_shared_memory(pid)
                if handle := self._handles.pop(pid, None):
                    family = tree.children(os.getpid(), every_thread=False)
                    with handle:
                        _tell(
                            handle,
                            code=os.waitstatus_to_exitcode(status),
                            at=time.monotonic(),
                            strays=any(child not in self._handles for child in family),
                        )


def _tell(handle: socket.socket, **news: object) -> None:
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        handle.send(json.dumps(news).encode(), socket.MSG_NOSIGNAL)
