"""Makes seeded programs for ranks, as test functions: legal ones, and ones with one planted fault.

A program is a list of steps in one global order, so that it cannot deadlock. Work that is issued
asynchronously is waited for at any later point.
"""

import random
from dataclasses import dataclass

HEAD = """
import threading
import time

import pytest
import torch
import torch._dynamo  # once, and not in each rank
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import bfloat16, float16, float32, int32, int64

SUM, MAX, MIN = dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.MIN


def in_a_thread(call, joined):
    done = []
    thread = threading.Thread(target=lambda: done.append(call()))
    thread.start()
    if joined:
        thread.join()
    while not done:
        time.sleep(0.001)
    return thread
"""

_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_COLLECTIVES = tuple(dict.fromkeys((*_REDUCING, *_ROOTED, "all_gather", "all_gather_flat")))
_GATHERING = ("all_reduce", "reduce_scatter", "all_gather", "all_gather_flat")
# Each finding, and the steps that it can be planted in.
_ANYWHERE = {
    "collective": _COLLECTIVES,
    "root": _ROOTED,
    "reduce-op": _REDUCING,
    "dtype": _COLLECTIVES,
    "size": (*_COLLECTIVES, "message"),
    "splits": ("all_to_all",),
    "members": ("new_group",),
    "shape": ("all_reduce", "broadcast", "all_gather", "message"),
    "message-size": ("message",),
    "message-dtype": ("message",),
    "non-contiguous": ("all_reduce", "broadcast"),
    "tag-order": ("two_messages",),
    "group-order": ("two_groups",),
    "two-threads": ("thread",),
    "call-site": _GATHERING,
    "never-waited": _COLLECTIVES,
    "unmatched": ("last",),
    "buffer-written": ("all_reduce", "broadcast", "all_gather"),
    "before-wait": ("all_reduce",),
}
_ON_DEVICES = {
    "stream-race": ("stream",),
    "record-stream": ("stream",),
}
# An accelerator's backend refuses these, or hangs on them, so they are no mere hazards there.
_HOST_ONLY = ("non-contiguous", "message-size", "group-order", "unmatched")
_ASYNCHRONOUS = ("never-waited", "buffer-written", "before-wait")


def faults(devices: bool) -> list[str]:
    if not devices:
        return list(_ANYWHERE)
    return [name for name in _ANYWHERE | _ON_DEVICES if name not in _HOST_ONLY]


@dataclass(frozen=True)
class Program:
    name: str
    source: str
    fault: str = ""
    culprit: int = -1


class _Writer:
    def __init__(self, chance: random.Random) -> None:
        self.chance, self.size = chance, chance.choice((3, 4))
        everybody = list(range(self.size))
        self.groups = [everybody] + [
            sorted(chance.sample(everybody, chance.randint(2, self.size)))
            for _ in range(chance.randint(0, 2))
        ]
        self.lines: list[str] = []
        self.waits: list[tuple[list[int], str]] = []
        self.culprit = -1
        self._fault, self._step = "", 0

    def add(self, ranks: list[int], *lines: str) -> None:
        self.lines += [f"if r in {ranks}:", *(f"    {line}" for line in lines)]

    def odd(self, fault: str, usual: object, planted: object) -> str:
        """An expression that differs on the culprit, if this step has that fault."""
        if fault != self._fault:
            return str(usual)
        return f"({planted} if r == {self.culprit} else {usual})"

    def step(self, kind: str, fault: str = "") -> None:
        """A fault needs three ranks, for a majority to tell who has it."""
        chance, least = self.chance, 3 if fault else 2
        index = chance.choice([i for i, each in enumerate(self.groups) if len(each) >= least])
        members, group = self.groups[index], f"g[{index}]"
        self._fault, self._step = fault, self._step + 1
        if fault:
            self.culprit = chance.choice(members)
        if kind in _COLLECTIVES:
            self._collective(kind, members, group)
        else:
            getattr(self, f"_{kind}")(members, group)
        chance.shuffle(self.waits)
        while self.waits and chance.random() < 0.5:
            self.add(*self.waits.pop())

    def _tensor(self) -> tuple[str, str]:
        """The arguments of `new`: a shape, and a dtype."""
        rows = self.chance.randint(2, 5)
        shape = self.odd("size", (rows, 6), (rows + self.chance.choice((-1, 1)), 6))
        shape = self.odd("shape", shape, (2 * rows, 3))
        usual, other = self.chance.sample(("float32", "float16", "bfloat16", "int32", "int64"), 2)
        return shape, self.odd("dtype", usual, other)

    def _issue(self, members: list[int], call: str, result: str) -> None:
        """`call` lacks its closing bracket."""
        work, fault, culprit = f"work{self._step}", self._fault, [self.culprit]
        overlaps = fault in _ASYNCHRONOUS or self.chance.random() < 0.4
        calls = dict.fromkeys(members, call)
        if fault == "collective":
            calls[self.culprit] = f"dist.barrier({call.rpartition(' ')[2]}"
        lines = {r: f"{work} = {each}, async_op={overlaps})" for r, each in calls.items()}
        apart = culprit if fault in ("collective", "call-site") else []
        for ranks in filter(None, (apart, [rank for rank in members if rank not in apart])):
            self.add(ranks, lines[ranks[0]])
        if fault in ("buffer-written", "before-wait"):
            self.add(culprit, f"{result}.zero_()" if fault == "buffer-written" else f"{result} + 1")
        if overlaps:
            waiting = [rank for rank in members if [rank] != culprit or fault != "never-waited"]
            self.waits.append((waiting, f"{work}.wait()"))

    def _collective(self, kind: str, members: list[int], group: str) -> None:
        (shape, dtype), n = self._tensor(), len(members)
        own, many = f"own{self._step}", f"many{self._step}"
        usual, other = self.chance.sample(("SUM", "MAX", "MIN"), 2)
        op = self.odd("reduce-op", usual, other)
        root = self.odd("root", *self.chance.sample(members, 2))
        layout = self.odd("non-contiguous", own, f"{own}.t().contiguous().t()")
        parts = f"[new({shape}, {dtype}) for _ in range({n})]"
        if kind == "all_gather_flat":
            parts = f"torch.cat({parts})"
        self.add(members, f"{own}, {many} = new({shape}, {dtype}), {parts}")
        call = {
            "all_reduce": f"dist.all_reduce({layout}, {op}",
            "reduce": f"dist.reduce({own}, {root}, {op}",
            "reduce_scatter": f"dist.reduce_scatter({own}, {many}, {op}",
            "broadcast": f"dist.broadcast({layout}, {root}",
            "gather": f"dist.gather({own}, {many} if r == {root} else None, {root}",
            "scatter": f"dist.scatter({own}, {many} if r == {root} else None, {root}",
            "all_gather": f"dist.all_gather({many}, {own}",
            "all_gather_flat": f"dist.all_gather_into_tensor({many}, {own}",
        }[kind]
        self._issue(members, f"{call}, group={group}", own)

    def _all_to_all(self, members: list[int], group: str) -> None:
        """Uneven, with empty parts. A wrong count is the receiver's, which no peer confirms."""
        rows = {s: [self.chance.randint(0, 3) for _ in members] for s in members}
        room = {t: [rows[s][index] for s in members] for index, t in enumerate(members)}
        if self._fault:
            room[self.culprit][self.chance.randrange(len(members))] += 4
        tensors = f"new((sum({room}[r]), 2), float32), new((sum({rows}[r]), 2), float32)"
        call = f"dist.all_to_all_single({tensors}, {room}[r], {rows}[r], group={group}"
        self._issue(members, call, "")

    def _barrier(self, members: list[int], group: str) -> None:
        self._issue(members, f"dist.barrier(group={group}", "")

    def _functional(self, members: list[int], group: str) -> None:
        result = f"result{self._step}"
        self.add(members, f"{result} = functional.all_reduce(new(3, float32), 'sum', {group})")
        self.waits.append((members, f"assert ({result} + 0).tolist() == [{len(members)}] * 3"))

    def _ends(self, members: list[int]) -> tuple[int, int]:
        """A source and a target, which is the one to have a fault."""
        target = self.culprit if self._fault else self.chance.choice(members)
        return self.chance.choice([rank for rank in members if rank != target]), target

    def _transfer(self, rank: int, call: str, name: str) -> None:
        self.add([rank], f"{name} = dist.{call}")
        self.waits.append(([rank], f"{name}.wait()"))

    def _message(self, members: list[int], group: str) -> None:
        source, target = self._ends(members)
        rest = f"{group}, {self.chance.randint(0, 2)})"
        wrong = {"size": (3, 6), "message-size": (5, 6), "shape": (6, 4)}.get(self._fault, (4, 6))
        room = f"new({wrong}, {self.odd('message-dtype', 'float32', 'int32')})"
        self._transfer(source, f"isend(new((4, 6), float32), {target}, {rest}", f"s{self._step}")
        self._transfer(target, f"irecv({room}, {source}, {rest}", f"r{self._step}")

    def _two_messages(self, members: list[int], group: str) -> None:
        source, target = self._ends(members)
        for turn, tag in enumerate((7, 8)):
            wanted, name = 15 - tag if self._fault else tag, f"{self._step}_{turn}"
            self._transfer(source, f"isend(new(2, int64), {target}, {group}, {tag})", f"s{name}")
            self._transfer(target, f"irecv(new(2, int64), {source}, {group}, {wanted})", f"r{name}")

    def _new_group(self, members: list[int], group: str) -> None:
        everybody = self.groups[0]
        usual = sorted(self.chance.sample(everybody, self.chance.randint(2, self.size - 1)))
        self.lines.append(f"g.append(dist.new_group({self.odd('members', usual, everybody)}))")
        self.groups.append(usual)

    def _two_groups(self, members: list[int], group: str) -> None:
        self.lines.append(f"g.append(dist.new_group({members}))")
        self.groups.append(members)
        order = self.odd("group-order", f"[{group}, g[-1]]", f"[g[-1], {group}]")
        call = "dist.all_reduce(new(2, float32), group=each, async_op=True)"
        self.add(members, f"for work in [{call} for each in {order}]: work.wait()")

    def _thread(self, members: list[int], group: str) -> None:
        joined = self.odd("two-threads", True, False)
        call = f"dist.broadcast(new(2, float32), {members[0]}, {group})"
        self.add(members, f"thread = in_a_thread(lambda: {call}, {joined})", call, "thread.join()")

    def _stream(self, members: list[int], group: str) -> None:
        self.add(
            members,
            "main, side = torch.accelerator.current_stream(), torch.Stream(world.device)",
            "side.wait_stream(main)",
            "with side: batch = new(977, float32) * 2",
            f"if {self.odd('stream-race', True, False)}: main.wait_stream(side)",
            f"if {self.odd('record-stream', True, False)}: batch.record_stream(main)",
            "total = batch + 1",
            "del batch",
            "with side: new(977, float32)",
            f"dist.all_reduce(total, group={group})",
        )

    def _last(self, members: list[int], group: str) -> None:
        """Is written after all else."""


def program(seed: int, devices: bool, fault: str = "") -> Program:
    chance = random.Random(f"{seed} {fault}")
    writer = _Writer(chance)
    kinds = [*_COLLECTIVES, "all_to_all", "barrier", "functional", "message", "message"]
    kinds += ["two_messages", "new_group", "two_groups", "thread", *(["stream"] if devices else [])]
    steps = [(chance.choice(kinds), "") for _ in range(chance.randint(4, 16))]
    if fault:
        planted = chance.choice((_ANYWHERE | _ON_DEVICES)[fault]), fault
        steps.insert(chance.randint(0, len(steps)), planted)
    opening = [
        "r, new = world.rank, lambda shape, d: torch.ones(shape, dtype=d, device=world.device)",
        f"g = [world.group, *(dist.new_group(ranks) for ranks in {writer.groups[1:]})]",
    ]
    for kind, name in steps:
        writer.step(kind, name)
    for ranks, line in writer.waits:
        writer.add(ranks, line)
    writer.lines += ["dist.barrier()", "for each in g[1:]: dist.destroy_process_group(each)"]
    if fault == "unmatched":
        writer.add([writer.culprit], "dist.all_reduce(new(2, float32), async_op=True).get_future()")
    name = f"test_{fault.replace('-', '_') or 'legal'}_{seed}"
    body = "".join(f"    {line}\n" for line in (*opening, *writer.lines))
    mark = f"@pytest.mark.ranks({writer.size}, continuous=True)"
    return Program(name, f"\n\n{mark}\ndef {name}(world):\n{body}", fault, writer.culprit)
