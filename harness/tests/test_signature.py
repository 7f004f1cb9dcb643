"""Which failures are the same: to a hunt, in one version of the sources, and to a rerun."""

import pytest

from rankwise._diagnosis import signature as signatures
from rankwise._formats import migration


def signature(summary, detail=""):
    """The failures here are spelt as version 1 stored them. test_migration.py has live ones."""
    return signatures.signature(migration.facts_in(summary, detail))


def raised(summary, code="assert a == b", line=3, folder="/a", caller=9):
    return signature(
        summary,
        "Traceback (most recent call last):\n"
        f'  File "{folder}/t.py", line {caller}, in test\n    check()\n'
        f'  File "{folder}/t.py", line {line}, in check\n    {code}\nError',
    )


def hung(summary, line):
    return signature(
        summary, f'rank 0, phase test:\n  File "/t.py", line {line}, in test\n    x{line}'
    )


QUOTED = '>   raise it\nE     File "/t.py", line 2, in f\nE       {}\nspawn.py:9: Raised'
ASSERTS = "rank 1 failed: AssertionError: 'old' != 'new'"
PAIRS = {
    "another rank saw another value": (
        raised(ASSERTS),
        raised("rank 0 (and ranks 2, 3) failed: AssertionError: '' != 'new'"),
        (True, True),
    ),
    "other numbers and paths": (
        raised("rank 1 failed: OSError: no /tmp/x1/f at 0x7f00, after 1.5 s: [0., -2e-05]"),
        raised("rank 0 failed: OSError: no /tmp/y/f at 0xab, after 12 s: [nan,  3.]", folder="/b"),
        (True, True),
    ),
    "other words from one line": (
        raised("rank 1 failed: KeyError: 'weight'"),
        raised("rank 1 failed: KeyError: 'bias'"),
        (True, False),
    ),
    "the same statement elsewhere": (raised(ASSERTS), raised(ASSERTS, line=4), (False, True)),
    "another caller": (raised(ASSERTS), raised(ASSERTS, caller=10), (False, True)),
    "another statement": (raised(ASSERTS), raised(ASSERTS, "assert c", 4), (False, False)),
    "another exception": (
        raised("rank 1 failed: torch.OutOfMemoryError: 1"),
        raised("rank 1 failed: torch.AcceleratorError: 1"),
        (False, False),
    ),
    "another signal": (
        signature("rank 1 was killed by SIGSEGV in mid-test"),
        signature("rank 1 was killed by SIGKILL in mid-test"),
        (False, False),
    ),
    "a hang, sampled elsewhere": (
        hung("rank 2 (and rank 3) timed out after 5.01 s in phase test", 5),
        hung("rank 0 timed out after 5 s in phase test", 6),
        (True, True),
    ),
    "a hang in another phase": (
        hung("rank 0 timed out after 5 s in phase test", 5),
        hung("rank 0 timed out after 5 s in phase teardown", 5),
        (False, False),
    ),
    "a deadlock with other waiters": (
        signature("deadlock: rank 0 finished, but ranks 1-3 still wait for it in barrier #2"),
        signature(
            "deadlock: rank 2 (and rank 3) finished, but rank 1 still waits for it in barrier #2"
        ),
        (True, True),
    ),
    "two errors that one launcher's exception quotes": (
        signature("Raised:", QUOTED.format("load()")),
        signature("Raised:", QUOTED.format("save()").replace("line 2", "line 3")),
        (False, False),
    ),
    "two statements without ranks": (
        signature("assert 1 == 2", ">   assert a == b\nE   assert 1 == 2\nt.py:3: Error"),
        signature("assert 1 == 2", ">   assert c == d\nE   assert 1 == 2\nt.py:4: Error"),
        (False, False),
    ),
}


@pytest.mark.parametrize(("first", "second", "same"), PAIRS.values(), ids=PAIRS)
def test_two_failures(first, second, same):
    assert (len({first, second}) == 1, first.recurs_as(second)) == same
