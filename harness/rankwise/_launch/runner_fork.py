"""Ranks that inherit the runner's own memory, for a test that has asked its launcher to fork."""

import atexit
import gc
import multiprocessing
import os
import socket
import warnings
from collections.abc import Collection, Sequence
from multiprocessing import util

from rankwise._events import wire
from rankwise._events.commands import Context
from rankwise._launch import tree
from rankwise._launch.client import ForkClient, Keeper, datagram_pair
from rankwise._launch.fork_server import ForkServer
from rankwise._launch.importing import imports
from rankwise._launch.process import Process, Recipe, Waiter, fork_rank


class RunnerFork:
    """Starts one set of ranks, from a fork server that is itself a fork of the runner."""

    def __init__(self, keeper: Keeper, recipe: Recipe) -> None:
        self.labels: dict[str, str] = {}
        self._keeper, self._recipe, self._context = keeper, recipe, Context.capture()
        control, far = datagram_pair()
        self._client = ForkClient(control)
        # Through multiprocessing, which mends its own queues and locks after a fork.
        self._server = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(control, far, os.getpid())
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of threads, some of them ours
            self._server.start()
        os.close(far)

    def _serve(self, near: socket.socket, control: int, runner: int) -> None:
        near.close()
        os.setsid()
        atexit._clear()
        atexit.register(util._exit_function)  # type: ignore[attr-defined]
        imports.disown()
        for step in self._recipe.base:
            step()
        gc.freeze()  # or each rank would flush the runner's open files as it exits
        if spawned := ForkServer(control, tree.watch(runner)).serve():
            request, fds = spawned
            tree.allow_tracing_by(runner)
            self._recipe.serve(wire.attach(fds[0]), request["stem"], None, True)

    def start(self, contexts: Sequence[Context], wait: Waiter) -> list[Process]:
        return [fork_rank(self._client, self._keeper, self._context) for _ in contexts]

    def prepare(self, imported: Collection[str] = ()) -> None:
        """Nothing can be prepared: the next launch must fork the runner as it is then."""

    def close(self) -> None:
        self._client.close()
        self._server.join()
