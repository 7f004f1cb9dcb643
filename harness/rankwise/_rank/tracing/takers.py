"""Traces the calls that go round torch's operators, straight to the object that takes them.

That is a backend which the test calls itself, or a process group written in Python. Their classes
may be anybody's, so they are found among the subclasses of torch's two.
"""

import functools
import inspect
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from rankwise._oplog import operation_log
from rankwise._oplog.operation_log import GroupLog
from rankwise._oplog.signatures import Signature
from rankwise._rank import frames
from rankwise._rank.tracing import accesses, calls, groups, operators
from rankwise._rank.tracing.methods import C10D, Method, patch, patch_class, seconds
from rankwise._rank.tracing.operators import METHODS, Operator, flatten

__tracebackhide__ = True

_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_WITH_PEER = ("send", "recv", "broadcast", "reduce", "gather", "scatter")
_patched: set[tuple[type, str]] = set()


def _tensors(given: tuple[Any, ...], position: int | None) -> list[torch.Tensor]:
    if position is None or position >= len(given):
        return []
    return [each for each in flatten(given[position]) if isinstance(each, torch.Tensor)]


def _reduction(given: tuple[Any, ...]) -> str:
    for each in given:
        op = getattr(each, "reduceOp", each)
        if type(op) in (c10d.ReduceOp, c10d.ReduceOp.RedOpType):
            return calls.REDUCTIONS.get(int(getattr(op, "op", op)), "")
    return "SUM"


def _signature(
    group_log: GroupLog, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Signature, int]:
    """With the tag. Overloads take options, or else the root, the op and the timeout themselves."""
    name, given = operator.name, (*args, *kwargs.values())
    numbers = [each for each in args if type(each) is int]
    numbers += [each for key, each in kwargs.items() if type(each) is int and key != "tag"]
    tag, peer = 0, None
    if name in ("send", "recv"):
        peers = int(operator.has_peer)
        tag = kwargs.get("tag", numbers[peers] if numbers[peers:] else 0)
        peer = numbers[0] if numbers and peers else None
    elif name in _WITH_PEER:
        roots = [each.rootRank for each in given if hasattr(each, "rootRank")]
        peer = [*roots, *numbers, 0][0]
    with torch._C.DisableTorchFunction():
        reads, writes = (
            tuple(map(calls.layout_of, _tensors(args, position)))
            for position in (operator.reads, operator.writes)
        )
    splits: Any = operators.NO_SPLITS
    if operator.sends == "rows" and len(args) > 3:
        splits = tuple(args[2] or ()), tuple(args[3] or ())
    elif operator.sends == "rows":  # whatever came by keyword is left unknown
        operator, reads, writes = Operator(name, None, None), (), ()
    timeouts = (seconds(getattr(each, "timeout", each)) for each in given)
    reduction = _reduction(given) if name in _REDUCING else ""
    details = splits, peer, reduction, next(filter(None, timeouts), None), frames.site()
    return operators.signature(group_log, operator, reads, writes, *details), tag


def _call(operator: Operator, issue: Method) -> Method:
    def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(issue, self, *args, **kwargs)
        group_log = groups.log_of_taker(self)
        if group_log is None and groups.overrides(self):
            with calls.within(None):
                return call()
        if group_log is None or calls.is_within(group_log):
            return call()
        signature, tag = _signature(group_log, operator, args, kwargs)
        reads, writes = _tensors(args, operator.reads), _tensors(args, operator.writes)
        if operator.reads == operator.writes:
            reads = []
        accesses.lift()
        try:
            return calls.trace(group_log, signature, tag, call, args, reads, writes, boxed=False)
        finally:
            accesses.settle()

    return traced


def _construction(init: Method) -> Method:
    def traced(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if getattr(self, "logs_its_calls", False):
            return
        for owner, name in groups.overrides(self):
            _patch_once(owner, name, functools.partial(_call, METHODS[name]))
        named = (kwargs[key] for key in ("store", "rank", "size") if key in kwargs)
        groups.constructed(self, (*args, *named))

    return traced


def _patch_once(owner: type, name: str, wrap: Any) -> None:
    if (owner, name) not in _patched:
        _patched.add((owner, name))
        patch_class(owner, name, wrap)


def _window(create: Method) -> Method:
    def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
        operation_log.unchecked("makes a window, whose one-sided transfers are not logged")
        return create(self, *args, **kwargs)

    return traced


def find_classes() -> None:
    """A subclass in Python calls one of these constructors, whenever it comes to be defined."""
    kinds: list[type] = [c10d.ProcessGroup, c10d.Backend]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if "__init__" in vars(kind) and not inspect.isfunction(vars(kind)["__init__"]):
            _patch_once(kind, "__init__", _construction)


def install() -> None:
    for name, operator in METHODS.items():
        patch(f"{C10D}:Backend.{name}", functools.partial(_call, operator))
    for owner in ("ProcessGroup", "Backend"):
        patch(f"{C10D}:{owner}.new_window", _window)
    find_classes()
