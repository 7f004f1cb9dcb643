"""Pickles a call for a rank, and notes which modules the rank will have to import for it."""

import collections
import functools
import io
import marshal
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import context, resource_sharer
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

_EVERYWHERE = {"__main__", "cloudpickle", "numpy", "rankwise", "_pytest", "pytest"}


class _Spawning:
    """Poses as a process being spawned. Otherwise queues, locks and pipes refuse to be pickled."""

    DupFd = resource_sharer.DupFd

    def duplicate_for_child(self, fd: int) -> int:
        return fd


class Descriptor:
    """A file descriptor to send. A rank unpickles an object whose `detach()` returns a copy."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle.dumps(resource_sharer.DupFd(self._fd)),)


class Inherited:
    """A call that a fork of this process finds in its own memory, whatever it holds."""

    def __init__(self, function: Callable[..., object], arguments: Sequence[object]) -> None:
        self._function, self._arguments = function, arguments
        _inherited[id(self)] = self

    def __call__(self) -> object:
        return self._function(*self._arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_inherited, (id(self),)


_inherited: weakref.WeakValueDictionary[int, Inherited] = weakref.WeakValueDictionary()


def _find_inherited(key: int) -> Inherited:
    return _inherited[key]


def _home(thing: object) -> str | None:
    """The module that `thing` is imported from, unless every template has it."""
    if isinstance(thing, types.ModuleType):
        name = thing.__name__
    elif isinstance(thing, type | types.FunctionType) and "<" not in thing.__qualname__:
        name = str(thing.__module__)
    else:
        return None
    package = name.partition(".")[0]
    is_torch = package == "torch" and not name.startswith("torch.testing.")
    if is_torch or package in _EVERYWHERE or package in sys.stdlib_module_names:
        return None
    return name if getattr(sys.modules.get(name), "__file__", None) else None


class _LikeMultiprocessing(ForkingPickler):
    """Functions go by name, and tensors move to shared memory."""

    modules: dict[str | None, None]

    def reducer_override(self, thing: object) -> Any:
        self.modules[_home(thing)] = None
        return NotImplemented


def _copied_unless_shared(share: Callable[[Any], Any], thing: Any) -> Any:
    memory = getattr(thing, "_untyped_storage", thing)
    if getattr(memory, "is_sparse", False) or memory.device.type != "cpu" or not memory.is_shared():
        return thing.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return share(thing)


class _WithClosures(cloudpickle.Pickler):  # type: ignore[misc]
    """Closures go by value, and each rank gets its own copy of a tensor that is not shared."""

    modules: dict[str | None, None]

    def __init__(self, file: io.BytesIO) -> None:
        table = dict(ForkingPickler(file).dispatch_table)
        for kind, share in table.items():
            if hasattr(kind, "is_shared"):
                table[kind] = functools.partial(_copied_unless_shared, share)
        # cloudpickle would leave out the file's name, by which a report shows the user's line.
        code: dict[Any, Any] = {
            types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))
        }
        self.dispatch_table = collections.ChainMap(code, cloudpickle.Pickler.dispatch_table, table)
        super().__init__(file)

    def reducer_override(self, thing: object) -> Any:
        self.modules[_home(thing)] = None
        return super().reducer_override(thing)


def for_one_rank(thing: object, closures: bool) -> tuple[bytes, list[str]]:
    """The pickle, whose descriptors can be fetched once, and the modules that it names."""
    file = io.BytesIO()
    pickler = _WithClosures(file) if closures else _LikeMultiprocessing(file)
    pickler.modules = {}
    context.set_spawning_popen(_Spawning())  # type: ignore[arg-type]
    try:
        pickler.dump(thing)
    finally:
        context.set_spawning_popen(None)
    return file.getvalue(), list(filter(None, pickler.modules))
