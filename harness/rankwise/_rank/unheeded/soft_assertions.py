"""Reports a failed check of pytest-check at once.

Its plugin reports only at the end of a test. The failure would be lost if the rank exited or was
killed before that, or if pytest does not run in the rank at all, as in a script.
"""

import functools
import re
import sys

from rankwise._patches.after_import import AfterImport
from rankwise._rank import errors
from rankwise._rank.unheeded.tickets import Ticket

_COLOUR = re.compile(r"\x1b\[\d*m")
_tickets: list[Ticket] = []


def _failed(text: str) -> None:
    log = sys.modules["pytest_check"].check_log
    if getattr(log, "get_xfailed_failure", bool)():  # releases before 2.5 expect no failures
        return
    text = _COLOUR.sub("", text)
    _tickets.append(Ticket())
    _tickets[-1].complain(
        "", text, text, "a soft assertion", ancestry=errors.ancestry(AssertionError)
    )


@functools.cache
def install() -> None:
    """Call this in a rank. In the template, pytest's own import hook would come before ours."""
    AfterImport("pytest_check", lambda module: module.check.call_on_fail(_failed)).install()


def end_test() -> None:
    """Failures that are gone by now were taken by the plugin, which has reported them itself."""
    if _tickets and not sys.modules["pytest_check"].any_failures():
        for ticket in _tickets:
            ticket.heed()
    _tickets.clear()
