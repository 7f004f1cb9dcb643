"""Shows what operators do to CPU tensors, but only while an async operation is writing one.

A read leaves no trace in a tensor, so it takes a dispatch mode to see one. The mode slows every
operator down, and is therefore in place only while there is a watcher. It lies beneath the test's
own modes, which come and go above it. Only the main thread gets it: a thread that ends with a mode
in place needs the interpreter to free it, and the interpreter may be gone by then.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch._C import DispatchKey
from torch.optim import optimizer as optimizers
from torch.utils import _python_dispatch as dispatch

from rankwise._backends.opaque import opaque
from rankwise._rank.tracing.methods import Method, patch

__tracebackhide__ = True

# Besides views, `new_*` and `*_like`, these operators use none of a tensor's values.
_METADATA = (
    *("size", "stride", "numel", "dim", "storage_offset", "result_type", "record_stream"),
    *("set_", "resize_as_", "_has_compatible_shallow_copy_type", "wait_tensor", "wait_tensors"),
)
_TAKE_A_MODEL = ("to", "type_as", "view_as", "expand_as", "reshape_as")  # as their second argument
# torch turns these off beneath a mode, and then some complex operators give wrong results.
_LAZY_BITS = (DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor)
_FOREACH_KEYS = (*_LAZY_BITS, DispatchKey.ADInplaceOrView)  # or their writes bump no version
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Access(NamedTuple):
    tensor: torch.Tensor
    name: str  # of the operator, which has its namespace unless that is `aten`
    writes: bool = False
    group: str | None = None  # if the operator communicates


class Watcher(Protocol):
    def on_access(self, access: Access) -> None: ...


watchers: weakref.WeakValueDictionary[int, Watcher] = weakref.WeakValueDictionary()


def is_plain(value: object) -> bool:
    """Whether this is a CPU tensor with memory of its own, and not a wrapper such as DTensor."""
    if not isinstance(value, torch.Tensor):
        return False
    keys = torch._C._dispatch_keys(value)
    dense = keys.has(DispatchKey.CPU) and not value.is_nested
    return dense and not keys.has(DispatchKey.Python) and torch._C._has_storage(value)


def tell(accesses: Iterable[Access]) -> None:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        for access in accesses:
            if is_plain(access.tensor):
                for ref in watchers.valuerefs():
                    if watcher := ref():
                        watcher.on_access(access)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


@functools.cache
def _uses_values(func: Any) -> tuple[str, dict[str, bool]]:
    """The operator's name, and whether it writes to each of the arguments whose values it uses."""
    schema = func._schema
    name = schema.name.partition("::")[2]
    idle = name in _METADATA or name.startswith(("new_", "is_", "sym_")) or name.endswith("_like")
    # The calls of `c10d` are told where they are traced, with their group.
    if idle or torch.Tag.inplace_view in func.tags or func.namespace in ("prim", "c10d"):
        return name, {}
    used = schema.arguments[:1] if name in _TAKE_A_MODEL else schema.arguments
    return schema.name.removeprefix("aten::"), {each.name: each.is_write for each in used}


def _accesses(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Iterator[Access]:
    name, used = _uses_values(func)
    # The result tells a view best: `reshape` and `to` may copy, and `unsafe_split` does not say.
    viewed = {each.untyped_storage() for each in _listed(result) if is_plain(each)}
    for argument, value in (*zip(used, args, strict=False), *kwargs.items()):
        for tensor in filter(is_plain, _listed(value) if argument in used else ()):
            if used[argument] or tensor.untyped_storage() not in viewed:
                yield Access(tensor, name, used[argument])


@functools.cache
def _takes_only_tensors_at(func: Any) -> list[int]:
    if torch._C._should_allow_numbers_as_tensors(func._opname):
        return []
    types = (each.type for each in func._schema.arguments)
    return [at for at, kind in enumerate(types) if isinstance(kind, torch.TensorType)]


def _with_tensors(func: Any, args: Any) -> list[Any]:
    """torch hands a mode some constants, such as a traced module's, as numbers that it refuses."""
    mended = list(args)
    for at in _takes_only_tensors_at(func):
        if at < len(args) and (dtype := _NUMBERS.get(type(args[at]))):
            mended[at] = torch.tensor(args[at], dtype=dtype, device="cpu")
    return mended


class _Mode(dispatch.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would leave functions uncompiled

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `opaque` does that, without importing Dynamo

    @opaque
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):  # of a higher order, such as torch.cond
            return func(*args, **kwargs)
        with contextlib.ExitStack() as guards:
            for key in _FOREACH_KEYS if func.__name__.startswith("_foreach_") else _LAZY_BITS:
                guards.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            result = func(*_with_tensors(func, args), **kwargs)
        if watchers:
            tell(_accesses(func, args, kwargs, result))
        return result


_MODE = _Mode()


def _place(wanted: bool) -> None:
    if threading.get_ident() != threading.main_thread().ident:
        return
    modes = dispatch._get_current_dispatch_mode_stack()
    if (_MODE in modes) != wanted:
        for _ in modes:
            dispatch._pop_mode()
        for mode in [_MODE, *modes] if wanted else [each for each in modes if each is not _MODE]:
            dispatch._push_mode(mode)


@opaque
def settle() -> None:
    """Puts the mode in place if there is a watcher, and otherwise takes it away."""
    if watchers:
        _see_more()
        _place(True)
    elif torch._C._len_torch_dispatch_stack():
        _place(False)


def lift() -> None:
    """Takes the mode away, as for a call to a backend, whose threads would inherit it."""
    if torch._C._len_torch_dispatch_stack():
        _place(False)


def _exporting(export: Method) -> Method:
    def traced(self: Any, *args: Any, **kwargs: Any) -> Any:
        if watchers:
            tell([Access(self, export.__name__)])
        return export(self, *args, **kwargs)

    return traced


@functools.cache
def _see_more() -> None:
    for name in ("tolist", "numpy"):  # they use no operator
        patch(f"torch:Tensor.{name}", _exporting)
    # Autograd drops a mode that a hook has put in place, though the hook's work goes on.
    optimizers.register_optimizer_step_pre_hook(_before_step)


def _before_step(*_: Any) -> None:
    if not torch.compiler.is_compiling():
        settle()


def _leaving(leave: Method) -> Method:
    """Inference mode restores the dispatch keys that it found, though our mode has come or gone.

    Without this repair, every later operator would raise, or the test's own modes would be skipped.
    """

    def traced(self: Any, *args: Any) -> None:
        leave(self, *args)
        has_modes = torch._C._len_torch_dispatch_stack() > 0
        for key in (DispatchKey.Python, DispatchKey.PythonTLSSnapshot):
            torch._C._dispatch_tls_set_dispatch_key_included(key, has_modes)

    return traced


def install() -> None:
    patch("torch:inference_mode.__exit__", _leaving)
