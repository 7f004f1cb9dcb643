"""How the calls of one match disagree, and which rank is the odd one.

This is the one place that diagnoses a mismatch. The MPI and simulated backends only refuse to move
data that does not fit, and their errors become evidence beneath the finding that is made here.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from rankwise._diagnosis import words
from rankwise._diagnosis.checks.matching import MESSAGES, LoggedCall, Match
from rankwise._events.findings import CheckFinding
from rankwise._oplog.signatures import Share, Signature, Subject

T = TypeVar("T", bound=Hashable)
Calls = Sequence[LoggedCall]

# These mix the ranks' data. A barrier or a broadcast may well be called from two branches.
_COMBINING = ("all_reduce", "reduce", "reduce_scatter", "all_gather", "gather")
_FROM_ROOT = ("broadcast", "scatter")
_MOST_LISTED = 16  # ranks in a table, one by one


class Difference(NamedTuple):
    name: str
    odd: Calls
    how: str  # follows the first odd call in a sentence
    doubtful: bool = False
    tie: str = ""  # ends the sentence, if no side has more ranks than the odd one


def _vote(
    name: str, calls: Calls, value: Callable[[Signature], T | None], say: Callable[[T], str]
) -> Iterator[Difference]:
    """The rarest value against the commonest. None abstains, and a tie goes to the lowest rank."""
    camps: dict[T, list[LoggedCall]] = {}
    for call in calls:
        if (found := value(call.signature)) is not None:
            camps.setdefault(found, []).append(call)
    if len(camps) < 2:
        return

    def standing(camp: T) -> tuple[int, int]:
        # Ranks that make another call on their way out with an exception are odd, however many.
        unhurried = not all(call.signature.site.handling for call in camps[camp])
        count = len(camps[camp])
        return (unhurried, count) if name == "collective" else (count, unhurried)

    usual = max(camps, key=standing)
    rare = min((camp for camp in camps if camp != usual), key=standing)
    others = [call.rank for call in camps[usual]]
    theirs = f", but {words.ranks(others)} {'calls' if len(others) == 1 else 'call'}"
    odd, other = camps[rare][0].signature, camps[usual][0].signature
    if name == "collective":
        place = f" at {other.site.line}" if other.site.line else ""
        how = f"{theirs} {say(usual)}{_for(other)}{place}"
    else:
        purpose = "" if _for(other) == _for(odd) else _for(other)
        how = f" {say(rare)}".rstrip() + f"{theirs} it{purpose} {say(usual)}".rstrip()
        if name in ("size", "dtype"):
            how += _unlike_parameter(odd.subject, other.subject)
    tied = standing(rare) == standing(usual)
    sides = ([call.rank for call in camps[camp]] for camp in dict.fromkeys((rare, *camps)))
    yield Difference(name, camps[rare], how, tie=words.tie(*sides) if tied else "")


def _for(signature: Signature) -> str:
    return f" for {signature.subject.label}" if signature.subject else ""


def _unlike_parameter(ours: Subject | None, theirs: Subject | None) -> str:
    """The first parameter in which two ranks' copies of one unit differ."""
    if ours and theirs and ours.label == theirs.label:
        for pair in itertools.zip_longest(ours.parameters, theirs.parameters, fillvalue=["none"]):
            if pair[0] != pair[1]:
                return f"; the parameters first differ in {' against '.join(map(' '.join, pair))}"
    return ""


def _modules(calls: Calls) -> Iterator[Difference]:
    """Ranks that give a model's parts the same names must make each call for the same part."""
    models: dict[int, list[LoggedCall]] = {}
    for call in calls:
        if (subject := call.signature.subject) and subject.model:
            models.setdefault(subject.model, []).append(call)
    for alike in models.values():
        yield from _parts(alike, [call.signature.subject or Subject("") for call in alike])


def _parts(calls: Calls, subjects: Sequence[Subject]) -> Iterator[Difference]:
    one_name = len({each.unit[0] for each in subjects}) == 1

    def copy(unit: tuple[str, int]) -> str:
        which = f"an older copy ({unit[1]} back)" if unit[1] else "the model's newest copy"
        return f"in {which}" if one_name else ""

    yield from _vote("module", calls, lambda s: s.subject and s.subject.unit, copy)
    orders = [tuple(name for name, _ in each.parameters) for each in subjects]
    shared = len(list(itertools.takewhile(lambda n: len(set(n)) == 1, zip(*orders, strict=False))))

    def rest(signature: Signature) -> tuple[str, ...] | None:
        parameters = signature.subject and signature.subject.parameters
        return tuple(name for name, _ in parameters[shared:]) if parameters else None

    def say(names: tuple[str, ...]) -> str:
        listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
        return f"with {listed or 'nothing'}" + (f" after {orders[0][shared - 1]}" if shared else "")

    yield from _vote("module", calls, rest, say)


def _dtypes(signature: Signature) -> str | None:
    """An empty tensor carries nothing, whatever its dtype."""
    used = {dtype for dtype, count in (*signature.sends, *signature.recvs) if count}
    return " and ".join(sorted(used)) or None


def _count(shares: tuple[Share, ...], index: int) -> int:
    return shares[index if len(shares) > 1 else 0][1]


def _elements(count: int) -> str:
    return "1 element" if count == 1 else f"{count} elements"


def _amounts(calls: Calls) -> Iterator[Difference]:
    signatures = [call.signature for call in calls]
    name, root = signatures[0].name, signatures[0].peer
    finding = "splits" if name == "all_to_all" else "size"
    if all(len({count for _, count in (*s.sends, *s.recvs)}) <= 1 for s in signatures):
        each = " for each rank" if name in ("all_to_all", "reduce_scatter", "scatter") else ""
        yield from _vote(
            finding,
            calls,
            lambda s: next((count for _, count in (*s.sends, *s.recvs)), None),
            lambda count: f"with {_elements(count)}{each}",
        )
        return
    index = {rank: place for place, rank in enumerate(signatures[0].ranks)}
    transfers = [
        (source, target, _count(sends, index[target.rank]), _count(recvs, index[source.rank]))
        for source in calls
        for target in calls
        if (sends := source.signature.sends) and (recvs := target.signature.recvs)
        if root is None or root == (source if name in _FROM_ROOT else target).rank
    ]
    misfits = [each for each in transfers if each[2] != each[3]]
    if not misfits:
        return
    # The rank that disagrees with the most others; of two, the one whose number stands out from
    # an otherwise even exchange; failing that, the one that receives.
    quarrels = Counter(call for source, target, *_ in misfits for call in {source, target})
    source, target, sent, room = max(misfits, key=lambda m: max(quarrels[m[0]], quarrels[m[1]]))
    even = all(room in each[2:] for each in transfers)
    if (quarrels[source], even) > (quarrels[target], False):
        how = f" to send {_elements(sent)} to rank {target.rank}, which expects {room}"
        yield Difference(finding, [source], how)
    else:
        how = f" to get {_elements(room)} from rank {source.rank}, which sends {sent}"
        yield Difference(finding, [target], how)


def _bytes(share: Share) -> float:
    bits = re.search(r"\d+", share[0])
    return share[1] * max(1, int(bits[0]) / 8 if bits else 1)


def _send_and_recv(calls: Calls) -> tuple[LoggedCall, LoggedCall] | None:
    recv, send = sorted(calls, key=lambda call: call.signature.kind)
    return (send, recv) if send.signature.sends and recv.signature.recvs else None


def _into(name: str, send: LoggedCall, recv: LoggedCall) -> Difference:
    how = f" into {recv.signature.tensors}, but rank {send.rank} sends {send.signature.tensors}"
    return Difference(name, [recv], how + _for(send.signature))


def _sorted(match: Match) -> Calls:
    return sorted(match.calls, key=lambda call: call.rank)


def is_plain(match: Match) -> bool:
    """Whether all ranks made the very same call, of one size: nearly always, and quick to see."""
    first = match.calls[0].signature
    for call in match.calls:
        if call.signature is not first:
            return False
    return first.sends == first.recvs and len(first.sends) <= 1


def errors(match: Match) -> Iterator[Difference]:
    """The first says it best. The match need not be complete."""
    if len(match.calls) < 2:
        return
    calls, kind = _sorted(match), match.calls[0].signature.kind
    if kind == "join":
        yield from _vote("members", calls, lambda s: s.members, lambda m: f"with {list(m)}")
    elif kind in MESSAGES:
        pair = _send_and_recv(calls)
        if pair and _bytes(pair[0].signature.sends[0]) > _bytes(pair[1].signature.recvs[0]):
            yield _into("size", *pair)
    elif unlike := [
        *_vote("collective", calls, lambda s: s.name, str),
        *_vote("root", calls, lambda s: s.peer, "with root {}".format),
    ]:
        yield unlike[0]  # nothing else about such calls can be compared
    else:
        yield from _modules(calls)
        yield from _vote("reduce-op", calls, lambda s: s.reduction or None, "with {}".format)
        yield from _vote("dtype", calls, _dtypes, "with {}".format)
        yield from _amounts(calls)


def _shape(signature: Signature) -> str | None:
    """Dimensions of length 1 do not change where any element is."""
    shapes = signature.shape or ()
    if not sum(map(math.prod, shapes)):
        return None
    return " ".join(str([length for length in shape if length != 1] or [1]) for shape in shapes)


def _routes(calls: Calls) -> Iterator[Difference]:
    # A root often has a branch of its own, since only it passes a list or uses the result.
    calls = [call for call in calls if call.rank != call.signature.peer]
    sites = [call.signature.site for call in calls]
    if not sites or not all(site.comparable for site in sites):
        return
    shared = set.intersection(*({site.line, *site.callers} for site in sites))

    def route(signature: Signature) -> tuple[str, ...]:
        lines = dict.fromkeys((signature.site.line, *signature.site.callers))
        return tuple(line for line in lines if line not in shared)

    def say(lines: tuple[str, ...]) -> str:
        return f"by way of {lines[0]}" if lines else "directly"

    for found in _vote("call-site", calls, route, say):
        yield found._replace(how=f"{found.how}: different code, so perhaps unrelated data")


def hazards(match: Match) -> Iterator[Difference]:
    """Of a complete match that has no errors."""
    calls, first = _sorted(match), match.calls[0].signature
    if first.kind == "collective":
        for found in _vote("shape", calls, _shape, "with shape {}".format):
            yield found._replace(doubtful=True)
        # Only a tensor whose two orders differ counts as having its channels last, so ranks that
        # agree on the shape are sure to pair the wrong elements.
        for found in _vote("shape", calls, lambda s: s.order or None, "with its {}".format):
            alike = len({call.signature.shape for call in calls}) == 1
            yield found._replace(doubtful=not alike)
        if first.name in _COMBINING:
            yield from _routes(calls)
    elif first.kind in MESSAGES and (pair := _send_and_recv(calls)):
        send, recv = pair
        sent, room = send.signature.sends[0], recv.signature.recvs[0]
        if sent[0] != room[0]:
            # Raw bytes on one side are a way to send anything at all.
            raw = room[0] == "uint8" or (sent[0] == "uint8" and _bytes(sent) == _bytes(room))
            yield _into("message-dtype", send, recv)._replace(doubtful=raw or not sent[1])
        elif sent[1] != room[1]:
            yield _into("message-size", send, recv)
        elif _shape(send.signature) != _shape(recv.signature):
            yield _into("shape", send, recv)._replace(doubtful=True)
        if send.turn and recv.turn and send.turn != recv.turn:
            how = (
                f" as its recv number {recv.turn} from that rank, whose send number {send.turn} it "
                "is: only the tags pair them"
            )
            yield Difference("tag-order", [recv], how)
        elif (got := send.signature.ignored_tag) != (wanted := recv.signature.ignored_tag):
            how = f" for tag {wanted}, but gets the message with tag {got}: only their order counts"
            yield Difference("tag-order", [recv], how)


def table(calls: Calls, absent: Sequence[int] = ()) -> str:
    rows = {rank: [("(no call)", "", "", "", "", "")] for rank in absent}
    for call in calls:
        signature, site = call.signature, call.signature.site
        via = f"{site.via}()" if site.via and not site.direct else ""
        place = " < ".join(filter(None, (via, site.line, *site.callers[:3])))
        group = f"{signature.group} [{words.numbers(signature.ranks)}]"
        given = signature.tensors or (str(list(signature.members)) if signature.members else "")
        row = str(call), group, given, signature.reduction, site.thread, place
        rows.setdefault(call.rank, []).append(row)
    header = "rank", "call", "group", "with", "op", "thread", "at"
    # Among many ranks, those that did the same share their rows, or the odd one would be lost.
    alike: dict[object, list[int]] = {}
    for rank in sorted(rows):
        alike.setdefault(tuple(rows[rank]) if len(rows) > _MOST_LISTED else rank, []).append(rank)
    lines = ((words.numbers(ranks), *row) for ranks in alike.values() for row in rows[ranks[0]])
    return words.table([header, *lines])


def finding(difference: Difference, match: Match) -> CheckFinding:
    name, (odd, *_), how, doubtful, tie = difference
    site = odd.signature.site
    text = odd.located()
    if site.handling:
        text += f" on its way out with {site.handling}"
    text += how + tie
    if len(threads := {call.signature.site.thread for call in match.calls}) > 1:
        text += f"; the calls come from {len(threads)} different threads"
    rest = [call.at for call in match.calls if call not in difference.odd]
    return CheckFinding(
        name,
        tuple(call.rank for call in difference.odd),
        max(odd.at, min(rest, default=0)),
        text,
        site.line,
        table(match.calls, match.absent),
        tuple(call.operation for call in dict.fromkeys((odd, *match.calls))),
        match.absent,
        tuple(dict.fromkeys(call.error for call in match.calls if call.error)),
        bool(site.handling),
        doubtful,
        verb="calls",
    )
