"""Says what each allocation was for: parameters, the activations of a module, and so on.

The best evidence is identity: a block is the storage of a parameter, of a gradient or of an
optimizer's state. Next comes the part of torch that asked for it, and last when it lived.
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from rankwise._events.memory import (
    ACTIVATIONS,
    COMMUNICATION,
    GRADIENTS,
    OPTIMIZER,
    OTHER,
    PARAMETERS,
    TEMPORARIES,
)
from rankwise._rank import frames
from rankwise._rank.memory import places
from rankwise._simulator.core import memory
from rankwise._simulator.core.native import calls

Purpose = tuple[str, str]  # the kind and the `what` of a HeldPart

# Each pattern is for a "file:function" of torch. The first rule that any frame fits decides.
_RULES: dict[str, Purpose] = {
    r"distributed/.*:_?alloc_storage|fsdp/.*:init_all_gather_out": (PARAMETERS, "gathered by FSDP"),
    r"fsdp/.*:(_init_sharded_param|reset_sharded_param|_init_flat_param)": (PARAMETERS, ""),
    r"fsdp/.*:to_accumulated_grad": (GRADIENTS, "not yet reduced"),
    r"fsdp/.*:(foreach_all_gather|unshard)": (COMMUNICATION, "FSDP's all-gather"),
    r"fsdp/.*:(foreach_reduce|_reduce_grad)": (COMMUNICATION, "FSDP's reduce-scatter"),
    r"^nn/parallel/distributed": (COMMUNICATION, "DDP's buckets"),
    r"pipelining/.*:.*(recv|_from_meta|_infra)": (COMMUNICATION, "the pipeline's messages"),
    r"^nn/modules/.*:(_apply|__init__)$": (PARAMETERS, ""),
    r"^optim/.*:_init_group": (OPTIMIZER, ""),
    r"^optim/": (TEMPORARIES, "of the optimizer's step"),
}
_PATTERNS = list(map(re.compile, _RULES))  # once, and not in every fork
_COLLECTIVE = re.compile(r"^distributed/(distributed_c10d|_functional_coll|tensor/_redistribute)")
_WRAPPERS = re.compile(r"(^module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(\.|$)")


def _torch_frames(stack: int) -> list[str]:
    """Those inside the innermost module or line of the user's."""
    found = []
    for code, _ in memory.frames(stack):
        if code is memory.module_call() or frames.is_users(code.co_filename):
            break
        if code.co_filename.startswith(frames.TORCH):
            found.append(f"{code.co_filename.removeprefix(frames.TORCH)}:{code.co_name}")
    return found


@functools.cache
def _first_rule(frame: str) -> int:
    return next((n for n, rule in enumerate(_PATTERNS) if rule.search(frame)), len(_RULES))


def _by_stack(stack: int, in_module: bool) -> Purpose | None:
    called = _torch_frames(stack)
    if (rule := min(map(_first_rule, called), default=len(_RULES))) < len(_RULES):
        return list(_RULES.values())[rule]
    # Inside a module, what a collective returns is an activation like any other.
    if not in_module and any(map(_COLLECTIVE.match, called)):
        return COMMUNICATION, places.of_stack(stack)
    return None


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)


class Holders:
    def __init__(self) -> None:
        self._known: dict[int, Purpose] = {}  # by the event that allocated it
        self._names: dict[int, str] = {}  # of modules, by number
        self._roots: list[int] = []
        self._first_unnamed = len(memory.modules)

    def label(self, tensors: Iterable[object], purpose: Purpose) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in _tensors_in(list(tensors)):
                try:
                    address = getattr(tensor, "_local_tensor", tensor).untyped_storage().data_ptr()
                except RuntimeError:  # it is sparse, or wraps other tensors
                    continue
                self._known.setdefault(calls().rankwise_allocation_at(address), purpose)

    def _see_parameters(self, parameters: Sequence[Any]) -> None:
        self.label(parameters, (PARAMETERS, ""))
        leaves = [each for each in parameters if each.is_leaf]
        for name in ("grad", "main_grad"):  # the second is Megatron's
            self.label((getattr(each, name, None) for each in leaves), (GRADIENTS, ""))

    def see_optimizer(self, optimizer: Any) -> None:
        self._see_parameters([p for group in optimizer.param_groups for p in group["params"]])
        self.label(optimizer.state.values(), (OPTIMIZER, ""))

    def see_modules(self) -> None:
        """Looks at the modules that have run, which may be gone by the time of the report."""
        self._name_modules()
        for root in (memory.modules[number]() for number in self._roots):
            if root is not None:  # Megatron's wrapper has a list in the place of buffers()
                self._see_parameters(list(torch.nn.Module.parameters(root)))
                self.label(torch.nn.Module.buffers(root), (PARAMETERS, "buffers"))

    def _name_modules(self) -> None:
        if self._first_unnamed == len(memory.modules) and self._names:
            return
        self._first_unnamed = len(memory.modules)
        alive = {
            n: module for n, each in enumerate(memory.modules) if (module := each()) is not None
        }
        numbers = {id(module): number for number, module in alive.items()}
        inner = {id(each) for module in alive.values() for each in _beneath(module)}
        self._roots = [number for number, module in alive.items() if id(module) not in inner]
        for root in map(alive.__getitem__, self._roots):
            for name, module in root.named_modules():
                if id(module) in numbers:
                    # The layers of a stack add up under one name.
                    name = re.sub(r"(?<![^.])\d+(?=\.)", "*", _WRAPPERS.sub("", name).rstrip("."))
                    plain = name if name and not name.isdigit() else type(module).__name__
                    self._names[numbers[id(module)]] = plain

    def purposes(
        self, events: memory.Table, step_ends: Sequence[int]
    ) -> tuple[list[Purpose], memory.Table]:
        """The distinct purposes, and for each event the number of its own."""
        born = np.flatnonzero(events["action"] == memory.ALLOCATE)
        frees = np.flatnonzero(events["action"] == memory.FREE)
        died = np.full(len(events), len(events))
        died[events["allocation"][frees]] = frees
        died, made = died[born], events[born]
        forward = born[(made["module"] > 0) & (made["in_backward"] == 0)]
        sees_forward = np.searchsorted(forward, died) > np.searchsorted(forward, born, "right")
        steps_seen = np.searchsorted(step_ends, died, "right")
        steps_seen -= np.searchsorted(step_ends, born, "right")
        passing = (steps_seen < 2) & (born >= (forward[0] if len(forward) else len(events)))
        facts = made["stack"], made["module"], made["in_backward"], passing, sees_forward
        infer = functools.cache(self._infer)
        numbers: dict[Purpose, int] = {}
        of_events = np.zeros(len(events), np.int64)
        of_events[born] = [
            numbers.setdefault(self._known.get(event) or infer(*rest), len(numbers))
            for event, *rest in zip(*(each.tolist() for each in (born, *facts)), strict=True)
        ]
        of_events[frees] = of_events[events["allocation"][frees]]
        return list(numbers), of_events

    def _infer(
        self, stack: int, module: int, in_backward: bool, passing: bool, sees_forward: bool
    ) -> Purpose:
        if purpose := _by_stack(stack, module > 0):
            return purpose
        if in_backward and not module:
            # Of what a backward pass makes, only gradients are kept for the next microbatch.
            if sees_forward and passing:
                return GRADIENTS, "not yet reduced"
            return TEMPORARIES, "of the backward pass"
        if passing:
            return ACTIVATIONS, self._names.get(module) or places.of_stack(stack)
        return OTHER, places.of_stack(stack)


def _beneath(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    return itertools.islice(module.modules(), 1, None)
