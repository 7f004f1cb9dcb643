"""Notices two threads that use one group with nothing to order their calls.

Each thread has a vector clock of the calls that it knows to have been issued. Starting and joining
a thread pass it on, and so does a Condition, on which events, queues and futures are built. The
finding therefore does not depend on how the threads happened to interleave.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from rankwise import _patches
from rankwise._oplog import operation_log
from rankwise._oplog.operation_log import GroupLog
from rankwise._oplog.signatures import Signature
from rankwise._rank.tracing.methods import Method

Clock = dict[int, int]  # for each thread, its latest call


class _Use(NamedTuple):
    thread: int
    call: int
    signature: Signature


_threads, _calls = itertools.count(), itertools.count(1)
_clocks: weakref.WeakKeyDictionary[object, Clock] = weakref.WeakKeyDictionary()  # threads, locks
_uses: weakref.WeakKeyDictionary[GroupLog, dict[int | None, _Use]] = weakref.WeakKeyDictionary()
_reported: set[str] = set()
_checking = False


class _Own(threading.local):
    def __init__(self) -> None:
        self.number = next(_threads)  # the kernel reuses its ids
        self.clock: Clock = {}
        # What orders a thread that Python did not start cannot be seen from here.
        self.seen = threading.get_ident() == threading.main_thread().ident


_own = _Own()


def _join(into: Clock, other: Clock) -> None:
    for thread, call in other.copy().items():
        if call > into.get(thread, 0):
            into[thread] = call


def _meet(lock: object) -> None:
    with contextlib.suppress(TypeError):  # a lock of the test's own making
        shared, own = _clocks.setdefault(lock, {}), _own.clock
        _join(shared, own)
        _join(own, shared)


def _issue(group_log: GroupLog, signature: Signature) -> None:
    own = _own
    if not own.seen:
        return
    uses = _uses.get(group_log)
    if uses is None:
        uses = _uses[group_log] = {}
    peer = None if signature.kind == "collective" else signature.peer
    last, where = uses.get(peer), signature.site.line
    if last and own.clock.get(last.thread, 0) < last.call and where not in _reported:
        _reported.add(where)
        text = (
            f"calls {_described(signature)} and {_described(last.signature)}, both on group "
            f"{signature.group}, with nothing to order the two threads"
        )
        operation_log.hazard("two-threads", text, where or last.signature.site.line)
    call = own.clock[own.number] = next(_calls)
    uses[peer] = _Use(own.number, call, signature)


def _described(signature: Signature) -> str:
    site = signature.site
    place = f" at {site.line}" if site.line else f" in {site.via}()" if site.via else ""
    thread = f"thread {site.thread!r}" if site.thread else "the main thread"
    return f"{signature.name}{place} from {thread}"


def _after(note: Callable[[Any], None], method: Method) -> Method:
    @functools.wraps(method)
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        note(self)
        return result

    return noted


def _before(note: Callable[[Any], None], method: Method) -> Method:
    @functools.wraps(method)
    def noted(self: Any, *args: Any, **kwargs: Any) -> Any:
        note(self)
        return method(self, *args, **kwargs)

    return noted


def _holding(condition: Any) -> None:
    _meet(condition._lock)


def _starting(thread: threading.Thread) -> None:
    _follow_conditions()
    if _checking:
        operation_log.on_issue.add(_issue)
    _clocks[thread] = _own.clock.copy()


def _started(thread: threading.Thread) -> None:
    if thread in _clocks:  # and not the stand-in for a native thread
        _own.clock, _own.seen = _clocks[thread], True


def _joined(thread: threading.Thread) -> None:
    _join(_own.clock, _clocks.get(thread, {}))


@functools.cache
def _follow_conditions() -> None:
    """Patches the ways in which threads signal. A rank with one thread is spared the cost."""
    for method in ("__init__", "__enter__"):  # a future is made by the thread that submits work
        _patches.wrap(f"threading:Condition.{method}", functools.partial(_after, _holding))
    for method in ("__exit__", "notify"):
        _patches.wrap(f"threading:Condition.{method}", functools.partial(_before, _holding))
    for method in ("set_result", "set_exception"):
        _patches.wrap(f"torch.futures:Future.{method}", functools.partial(_before, _meet))
    _patches.wrap("torch.futures:Future.wait", functools.partial(_after, _meet))
    _patches.wrap("threading:Event.is_set", functools.partial(_after, _looked_at))


def _looked_at(event: Any) -> None:
    if event._flag:
        _holding(event._cond)


def _polled(thread: threading.Thread) -> None:
    if thread not in threading.enumerate():
        _joined(thread)


def install() -> None:
    _patches.wrap("threading:Thread.start", functools.partial(_before, _starting))
    _patches.wrap("threading:Thread._set_native_id", functools.partial(_after, _started))
    _patches.wrap("threading:Thread.join", functools.partial(_after, _joined))
    _patches.wrap("threading:Thread.is_alive", functools.partial(_after, _polled))


def begin_test(checking: bool) -> None:
    global _checking
    _checking = checking
    if checking and threading.active_count() > 1:
        operation_log.on_issue.add(_issue)
    _uses.clear()
    _reported.clear()
