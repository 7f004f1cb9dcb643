"""A worker's conversation with the server: a bot session of the Remote Workers API.

In that API a lease is an action that the server has given to a worker. A session holds one lease at
a time, so a worker has a session for each action that it can run at once.
"""

import logging
import threading
import time
from contextlib import suppress
from copy import deepcopy
from typing import Any

import grpc
from buildgrid._protos.google.devtools.remoteworkers.v1test2 import bots_pb2 as bots
from buildgrid._protos.google.devtools.remoteworkers.v1test2.bots_pb2_grpc import BotsStub
from buildgrid._protos.google.rpc import code_pb2

from ..config import INSTANCE
from ..offers import SILENCE_SECONDS
from .capacity import Capacity

# The server holds a request for work for four fifths of this.
_CALL_SECONDS = 6
_RETRY_SECONDS = 0.5
_SESSION_IS_OVER = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.DATA_LOSS)


class Link:
    """The connection that a worker's sessions share."""

    def __init__(self, channel: Any, address: str) -> None:
        self.stub = BotsStub(channel)
        self._address = address
        self._was_up: bool | None = None

    def note(self, error: Any = None) -> None:
        if self._was_up != (error is None):
            self._was_up = error is None
            if error is None:
                logging.info("connected to %s", self._address)
            else:
                logging.warning(
                    "cannot reach %s, and will keep trying. Check that the pool is up, and --tls "
                    "if it is secured. (%s)",
                    self._address,
                    error.details(),
                )


class WorkerSession:
    def __init__(self, link: Link, capacity: Capacity, identifier: str) -> None:
        self._link, self.capacity, self._identifier = link, capacity, identifier
        self._state = bots.BotSession(bot_id=identifier)
        self._lock = threading.Lock()
        self._poll: Any = None
        self._interrupted = False
        self._answered = time.monotonic()

    def ask(self) -> Any:
        """Waits a few seconds for a lease, and returns it or None."""
        if not self._exchange(wants_work=True):
            return None
        return next((deepcopy(x) for x in self._state.leases if x.state == bots.ACTIVE), None)

    def interrupt(self) -> None:
        """Cuts `ask` short. A lease that is lost on the way comes again with the next call."""
        with self._lock:
            self._interrupted = True
            if self._poll is not None:
                self._poll.cancel()

    def still_holds(self, lease: Any) -> bool:
        """Tells the server that we live. While it is out of reach, the lease is presumed ours."""
        self._exchange()
        self._hand_back(keep=lease.id)
        return any(held.id == lease.id for held in self._state.leases)

    def finish(self, lease: Any, status: Any, result: Any, give_up: threading.Event) -> None:
        for held in self._state.leases:
            if held.id == lease.id:
                held.state = bots.COMPLETED
                held.status.CopyFrom(status)
                if result is not None:
                    held.result.Pack(result)
        while True:
            self._hand_back()
            reached = self._exchange()
            if not self._state.leases or (not reached and give_up.wait(_RETRY_SECONDS)):
                return

    def close(self) -> None:
        # The first call withdraws our offer. A lease may have come just before it.
        if self._state.name and self._exchange() and self._state.leases:
            self._hand_back()
            self._exchange()

    def _hand_back(self, keep: str | None = None) -> None:
        for lease in self._state.leases:
            if lease.id != keep and lease.state != bots.COMPLETED:
                lease.state = bots.COMPLETED
                lease.status.code = code_pb2.UNAVAILABLE
                lease.status.message = "the worker is busy or stopping"

    def _exchange(self, wants_work: bool = False) -> bool:
        """Sends our state and takes the server's. Returns whether the server answered."""
        stub = self._link.stub
        if not self._state.leases and time.monotonic() - self._answered > SILENCE_SECONDS:
            self._state = bots.BotSession(bot_id=self._identifier)
        try:
            if not self._state.name:
                # Not yet asking for work: an interrupted creation would leave us without a name.
                request = bots.CreateBotSessionRequest(
                    parent=INSTANCE, bot_session=self._describe()
                )
                self._state = stub.CreateBotSession(request, timeout=_CALL_SECONDS)
                self._note_answer()
            with self._lock:
                if wants_work and self._interrupted:
                    self._interrupted = False
                    return False
            state = self._describe(wants_work)
            request = bots.UpdateBotSessionRequest(name=state.name, bot_session=state)
            call = stub.UpdateBotSession.future(request, timeout=_CALL_SECONDS)
            with self._lock:
                self._poll = call if wants_work else None
                if wants_work and self._interrupted:
                    call.cancel()
            with suppress(grpc.FutureCancelledError):
                self._state = call.result()
                self._note_answer()
                return True
        except grpc.RpcError as error:
            if self._state.name and error.code() in _SESSION_IS_OVER:
                # The server gave up on us, and has put our lease back in its queue.
                self._state = bots.BotSession(bot_id=self._identifier)
                return False
            self._link.note(error)
            if wants_work:
                time.sleep(_RETRY_SECONDS)
        return False

    def _note_answer(self) -> None:
        self._answered = time.monotonic()
        self._link.note()

    def _describe(self, wants_work: bool = False) -> Any:
        offer = self.capacity.offer()
        properties = [{"key": key, "value": value} for key, value in offer.properties().items()]
        state = deepcopy(self._state)
        # BuildGrid gives work to a session that is OK, and keeps any other alive all the same.
        state.status = bots.OK if wants_work and offer.state == "serving" else bots.UNHEALTHY
        del state.worker.devices[:]
        state.worker.devices.add(handle=offer.name, properties=properties)
        return state
