"""Saves the time that gloo's I/O thread would waste. Neither remedy changes what gloo does."""

import _thread
import contextlib
import os
import signal
import time
from collections.abc import Iterator

from rankwise._launch import tree

_IO_THREAD = "gloo_tcp_loop"
_NUDGE = signal.SIGURG  # harmless even if its handler is taken away
_NUDGE_EVERY, _MOST_NUDGES = 0.001, 100


def take_turns() -> None:
    """Keep the I/O threads that exist now from displacing another thread as they wake.

    They spin while another thread holds a connection's lock. One that has displaced that very
    thread spins for a whole time slice: milliseconds, in many a collective. Later groups must not
    inherit the policy, which makes gloo's race between one rank's connecting and another's closing
    several times likelier.
    """
    for thread in tree.threads_named(_IO_THREAD):
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))


@contextlib.contextmanager
def closing_promptly() -> Iterator[None]:
    """Closing each connection waits for the I/O thread to wake, which it does every 10 ms.

    A handled signal wakes it sooner.
    """
    threads = tree.threads_named(_IO_THREAD)

    def nudge() -> None:
        for _ in range(_MOST_NUDGES):
            time.sleep(_NUDGE_EVERY)
            if not [thread for thread in tuple(threads) if tree.signal_thread(thread, _NUDGE)]:
                return

    if threads and signal.getsignal(_NUDGE) == signal.SIG_DFL:
        signal.signal(_NUDGE, lambda *_: None)
        signal.siginterrupt(_NUDGE, False)  # every call but epoll_wait just goes on
        _thread.start_new_thread(nudge, ())
    try:
        yield
    finally:
        threads.clear()
