"""Turns the numbers that a test gives its ranks into the harness's.

Each rank logs in the test's numbers, and says which seat it takes in each world: the default
group with its subgroups, or a backend made by hand. The calls of a world are held back until all
its seats are taken, since only then is it known whom they concern.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rankwise._diagnosis import words
from rankwise._events.waits import Group, Operation
from rankwise._oplog.ring import Entry, Moment
from rankwise._oplog.signatures import Seat, Signature

_MOST_HELD = 80_000  # entries, after which the empty seats are taken to be outsiders'
_EPOCHS = 1 << 32  # more than any one world has
_ISSUE, _CLOSE, _SEAT = map(int, (Moment.ISSUE, Moment.CLOSE, Moment.SEAT))


@dataclass(eq=False)
class _Seating:
    """One world, and the ranks that have taken its seats."""

    serial: int
    name: str  # of its one group, if it was made by hand
    size: int
    seats: dict[int, int] = field(default_factory=dict)  # the harness's number, by the test's
    settled: bool = False  # no further rank will take a seat
    held: list[Entry] = field(default_factory=list)
    # By the id of the original, which the entry keeps alive. Hashing a signature is slow.
    translated: dict[int, tuple[Signature, Signature]] = field(default_factory=dict)


class Numbering:
    def __init__(self, size: int) -> None:
        self._size = size
        self._serials = itertools.count(1)
        self._filling: defaultdict[tuple[str | None, int], list[_Seating]] = defaultdict(list)
        self._worlds: dict[tuple[int, str], _Seating] = {}  # by rank, and by its name for the world
        self._holding: dict[tuple[int, int], _Seating] = {}  # by rank and serial
        # The latest seats: when each was taken, by whom, its name for the world, and the world.
        self._past: deque[tuple[float, int, str, _Seating]] = deque(maxlen=64 * size)

    def _world_of(self, rank: int, group: str) -> _Seating | None:
        return self._worlds.get((rank, group)) or self._worlds.get((rank, ""))

    def translate(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        for entry in entries:
            _, rank, moment, serial, _, _, data = entry
            if moment == _ISSUE and (world := self._world_of(rank, data.group)):
                joins = data.name == "init_process_group"
                if world.settled and not joins:
                    yield self._entry(world, entry)
                    continue
                # Without a backend it is matched with nothing, but shows what the rank last began.
                yield (*entry[:6], data._replace(backend=""))
                if not joins:
                    self._holding[rank, serial] = world
                    world.held.append(entry)
                    if len(world.held) > _MOST_HELD:
                        yield from self._settle(world)
            elif moment == _SEAT:
                yield from self._seat(entry[0], rank, Seat(*data))
            elif moment == _CLOSE and (world := self._world_of(rank, data[0])):
                if world.settled:
                    yield self._entry(world, entry)
                elif world.held:
                    world.held.append(entry)
            elif self._holding and (world := self._holding.get((rank, serial))):
                world.held.append(entry)
            else:
                yield entry

    def _seat(self, at: float, rank: int, seat: Seat) -> Iterator[Entry]:
        """A rank's nth world at an address is its peers' nth, so it takes the oldest free seat."""
        filling = self._filling[seat.address, seat.size]
        if seat.leaves:
            world = self._worlds.pop((rank, seat.group))
            del world.seats[seat.number]
            world.translated.clear()
            if world.settled and seat.address is not None:
                filling.insert(0, world)
            world.settled = False
            if len(filling) > 1 and all(map(self._is_being_joined, filling)):
                yield from self._seat_again(at, filling, seat)
            return
        free = (w for w in filling if seat.number not in w.seats and rank not in w.seats.values())
        found = next(free, None)
        if found is None:
            serial = next(self._serials)
            kind = seat.group.partition("#")[0]
            found = _Seating(serial, kind and f"{kind}#{serial}", seat.size)
            if seat.address is not None:
                filling.append(found)
        self._worlds[rank, seat.group] = found
        self._past.append((at, rank, seat.group, found))
        found.seats[seat.number] = rank
        if seat.address is None or len(found.seats) == min(found.size, self._size):
            yield from self._settle(found)

    def _is_being_joined(self, world: _Seating) -> bool:
        """Whether its ranks have made no call in it, and have not gone on to another."""
        current = (self._worlds.get((rank, "")) for rank in world.seats.values())
        return not world.held and all(each is world for each in current)

    def _seat_again(self, at: float, filling: list[_Seating], left: Seat) -> Iterator[Entry]:
        """Ranks that a failed claim to a seat kept in separate worlds may belong in one.

        Left apart, neither world would ever fill, and none of their calls would be compared.
        """
        seated = [pair for world in filling for pair in world.seats.items()]
        filling.clear()
        for number, rank in seated:
            yield from self._seat(at, rank, Seat("", left.address, left.size, number))

    def _settle(self, world: _Seating) -> Iterator[Entry]:
        world.settled = True
        for key, filling in list(self._filling.items()):
            if world in filling:
                filling.remove(world)
            if not filling:
                del self._filling[key]
        held, world.held = world.held, []
        for entry in held:
            self._holding.pop((entry[1], entry[3]), None)
            yield self._entry(world, entry)

    def release(self) -> Iterator[Entry]:
        """The calls that are still held, once no rank can come to take a seat."""
        for world in dict.fromkeys(self._holding.values()):
            yield from self._settle(world)

    def held(self) -> Iterator[Entry]:
        """Each rank's first call that is held, in each world."""
        for world in dict.fromkeys(self._holding.values()):
            issued = (entry for entry in reversed(world.held) if entry[2] == _ISSUE)
            yield from {entry[1]: entry for entry in issued}.values()

    def in_hindsight(self, rank: int, entries: Iterable[Entry]) -> Iterator[Entry]:
        """Entries of one rank that have been read already, translated again for its timeline."""
        seats = deque(each for each in self._past if each[1] == rank)
        worlds: dict[str, _Seating] = {}
        source = None
        for entry in entries:
            while seats and seats[0][0] <= entry[0]:
                _, _, name, seated = seats.popleft()
                worlds[name] = seated
            if entry[2] == _ISSUE and (world := worlds.get(entry[6].group) or worlds.get("")):
                entry = (*entry[:6], self._signature(world, entry[6]))
                source = world if entry[6].kind == "recv" else source
            elif entry[2] == Moment.SOURCE and source:
                entry = (*entry[:5], self._rank(source, entry[5]), None)
            yield entry

    def _rank(self, world: _Seating, number: int) -> int:
        """An empty seat gets a number that no rank has, unless its own rank may yet take it."""
        if number in world.seats:
            return world.seats[number]
        return self._size + number if world.settled or number in world.seats.values() else number

    def _group(self, world: _Seating, name: str, ranks: Iterable[int]) -> Group:
        return Group(world.name or name, tuple(self._rank(world, each) for each in ranks))

    def _entry(self, world: _Seating, entry: Entry) -> Entry:
        data: Any = entry[6]
        if entry[2] == _ISSUE:
            if (known := world.translated.get(id(data))) is None:
                if len(world.translated) >= 1024:
                    world.translated.clear()
                known = world.translated[id(data)] = data, self._signature(world, data)
            data = known[1]
        elif entry[2] == _CLOSE:
            group = self._group(world, data[0], data[1])
            data = group.name, group.ranks, data[2], data[3] + world.serial * _EPOCHS
        return (*entry[:6], data)

    def _signature(self, world: _Seating, signature: Signature) -> Signature:
        group = self._group(world, signature.group, signature.ranks)
        return signature._replace(
            group=group.name,
            ranks=group.ranks,
            epoch=signature.epoch + world.serial * _EPOCHS,
            peer=None if signature.peer is None else self._rank(world, signature.peer),
            members=self._group(world, "", signature.members).ranks,
        )

    def source(self, rank: int, group: str, number: int) -> int:
        """The rank that served a recv from any rank. `group` has been translated already."""
        own = (w for (each, _), w in self._worlds.items() if each == rank and w.name == group)
        world = next(own, None) or self._worlds.get((rank, ""))
        return self._rank(world, number) if world else number

    def _could_fill(self, world: _Seating, numbers: Collection[int]) -> tuple[list[int], bool]:
        """The ranks that those seats need, and whether any one of them may be enough."""
        seated = [world.seats[each] for each in numbers if each in world.seats]
        empty = len(numbers) - len(seated)
        if not empty or world.settled or world.size > self._size:
            return seated, False
        others = [rank for rank in range(self._size) if rank not in world.seats.values()]
        if empty == len(others):
            return sorted(seated + others), False
        return (seated, False) if seated else (others, True)

    def operation(self, rank: int, operation: Operation) -> Operation | None:
        """What a snapshot shows, in the harness's numbers. None if an outsider may complete it."""
        ranks, peer = operation.group.ranks, operation.peer
        world = self._world_of(rank, operation.group.name)
        if world is None or not ranks:
            return operation
        empty = [number for number in ranks if number not in world.seats]
        lacks: Collection[int] | None = operation.lacks
        if lacks is None and operation.kind == "join":
            lacks = empty if empty or operation.name == "init_process_group" else None
        needed, any_one = self._could_fill(world, lacks or ())
        if empty and not needed:
            return None
        return replace(
            operation,
            group=self._group(world, operation.group.name, ranks),
            peer=None if peer is None else self._rank(world, peer),
            lacks=None if lacks is None else tuple(needed),
            any_one=any_one,
            epoch=operation.epoch + world.serial * _EPOCHS,
        )

    def oldest_unfilled(self) -> str:
        """Says who is missing from a default group that its members are still in."""
        for (_, name), world in self._worlds.items():
            empty = set(range(world.size)) - world.seats.keys()
            needed, any_one = self._could_fill(world, empty)
            if needed and not name:
                present = words.ranks(world.seats.values())
                absent = f"{'any of ' if any_one else ''}{words.ranks(needed)}"
                return f"the init_process_group of {present} still lacks {absent}"
        return ""

    def legend(self, epoch: int) -> str:
        """How the test numbers the ranks of the world that a translated signature belongs to."""
        for world in self._worlds.values():
            if world.serial == epoch // _EPOCHS:
                own = sorted((r, number) for number, r in world.seats.items() if r != number)
                if own:
                    each = ", ".join(f"rank {rank} as {number}" for rank, number in own)
                    return f"These are rankwise's numbers, roots too. The test numbers {each}."
        return ""
