"""Calls that their peers have not matched."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence

from rankwise._diagnosis import words
from rankwise._diagnosis.checks import comparison
from rankwise._diagnosis.checks.matching import MESSAGES, LoggedCall, Match, channel
from rankwise._events.findings import CheckFinding

Closed = Collection[tuple[int, Hashable]]  # each rank, with each channel that it has destroyed


def unmatched(matches: Iterable[Match], wildcards: Collection[LoggedCall]) -> list[Match]:
    """`wildcards` are recvs from any rank that nobody waited for: each may have taken a send."""
    spare: dict[Hashable, list[LoggedCall]] = {}
    for recv in wildcards:
        spare.setdefault(recv.mailbox, []).append(recv)
    found = []
    for match in matches:
        call = match.calls[0]
        if call.signature.kind == "send" and spare.get(call.mailbox):
            spare[call.mailbox].pop()
        else:
            found.append(match)
    return found + [Match(None, recv.ends, [recv]) for recvs in spare.values() for recv in recvs]


def is_closed(match: Match, closed: Closed) -> bool:
    return all((call.rank, channel(call.signature)) in closed for call in match.calls)


def loose_ends(matches: Sequence[Match], closed: Closed) -> list[str]:
    ahead: dict[str, Counter[int]] = {}
    messages: dict[str, None] = {}
    for match in matches:
        call = match.calls[0]
        kind, group = call.signature.kind, call.signature.group
        if kind == "join" or is_closed(match, closed):
            continue
        if kind in MESSAGES:
            what = f"{'send to' if kind == 'send' else 'recv on'} rank {call.ends[1]}"
            messages[f"unmatched {what} in group {group} (tag {call.tag})"] = None
        else:
            ahead.setdefault(group, Counter()).update(each.rank for each in match.calls)
    collectives = [
        f"unmatched collectives in group {group}: "
        + ", ".join(f"rank {rank} issued {count} more" for rank, count in sorted(counts.items()))
        for group, counts in ahead.items()
    ]
    return [*collectives, *list(messages)[:20]]


def finding(match: Match) -> CheckFinding:
    calls, absent = sorted(match.calls, key=lambda call: call.rank), match.absent
    first, ranks = calls[0], tuple(call.rank for call in calls)
    if 0 < len(absent) < len(calls):
        text = f"never matches the {first.located()} of {words.ranks(ranks)}"
        ranks = absent
    else:
        who = words.ranks(absent) if absent else "its peers"
        text = f"calls {first.located()}, which is left unmatched by {who}"
    table = comparison.table(calls, absent)
    return CheckFinding("unmatched", ranks, first.at, text, first.signature.site.line, table)


def oldest(matches: Sequence[Match]) -> str:
    """Says who is missing from the first call that is still under way, if there is one."""
    for match in matches:
        first = match.calls[0]
        needed = first.signature.members or match.absent
        absent = [rank for rank in match.absent if rank in needed]
        if absent and not any(call.error for call in match.calls):
            present = words.ranks(call.rank for call in match.calls)
            return f"the {first.located()} of {present} still lacks {words.ranks(absent)}"
    return ""
