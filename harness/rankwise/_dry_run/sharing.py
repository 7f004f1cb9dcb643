"""Keeps a template's memory shared with its hundreds of forks.

A fork copies each page that it writes to, however little it writes. Two kinds of small write are
spread over thousands of pages: new objects that go into the gaps between old ones, and the counts
of references to old objects.
"""

import ctypes
import enum
import functools
import gc
import logging
import operator
import re
import sys
import types
from collections import defaultdict
from itertools import chain, filterfalse

import torch

from rankwise._launch import fork_server

_CLASSES = range(16, 513, 16)  # the sizes that Python's allocator serves from pools
_RUN = 24  # blocks in a row, which show that an allocator has come to fresh memory
_IMMORTAL = 0xFFFFFFFF  # a count of references that Python 3.12 and 3.13 never change
_M_ARENA_MAX = -8  # of mallopt. Otherwise each of autograd's threads would get a heap of its own.
_OWNERS = (type, types.ModuleType, types.FunctionType)  # of namespaces
# A mutable container is left out: a script may fill one with tensors, and drop it to free them.
_LASTING = (
    *(str, bytes, int, float, tuple, frozenset, enum.Enum, re.Pattern, logging.Logger),
    *(*_OWNERS, types.CodeType, types.BuiltinFunctionType),
    *(property, classmethod, staticmethod, types.MethodDescriptorType, types.MemberDescriptorType),
    *(types.GetSetDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.CellType, type(functools.cache(id))),
    *(torch.dtype, torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
    type(vars(torch.distributed.Work)["wait"]),  # a method of pybind11's
)
_MOST_LEVELS = 4  # a function, its code, the names in that, and each name
_NAMES = operator.attrgetter(
    "co_consts", "co_names", "co_name", "co_qualname", "co_filename", "co_varnames"
)


def _fill_gaps(allocate: "ctypes._NamedFuncPointer", size: int, step: int) -> None:
    allocate.restype, allocate.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    last = run = 0
    while run < _RUN:
        address = allocate(size)
        last, run = address, run + 1 if address - last == step else 0


def _make_immortal() -> None:
    """Of the objects that are never freed anyway: code, namespaces, and constants."""
    gc.unfreeze()
    level = gc.get_objects()
    gc.freeze()
    for _ in range(_MOST_LEVELS):
        by_kind = defaultdict(list)
        for thing in level:
            by_kind[type(thing)].append(thing)
        lasting = [each for kind in by_kind if issubclass(kind, _LASTING) for each in by_kind[kind]]
        owners = (each for kind in by_kind if issubclass(kind, _OWNERS) for each in by_kind[kind])
        namespaces = [each for each in gc.get_referents(*owners) if type(each) is dict]
        for address in map(id, lasting + namespaces):
            ctypes.c_ssize_t.from_address(address).value = _IMMORTAL
        # The collector tracks no strings or code, nor a container that has only such things.
        held = chain(
            gc.get_referents(*level), *by_kind[dict], *map(_NAMES, by_kind[types.CodeType])
        )
        untracked = list(filterfalse(gc.is_tracked, held))
        level = list(dict(zip(map(id, untracked), untracked, strict=True)).values())


def settle_pages() -> None:
    fork_server.gathers_at = 1
    if sys.version_info[:2] in ((3, 12), (3, 13)) and "t" not in sys.abiflags:  # by their layout
        _make_immortal()
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
    ctypes.CDLL(None).malloc_trim(0)
    for size in _CLASSES:
        _fill_gaps(ctypes.pythonapi["PyObject_Malloc"], size, size)
    for size in (4088, 1016, 248, *range(120, 23, -16)):
        _fill_gaps(ctypes.CDLL(None)["malloc"], size, size + 8)
