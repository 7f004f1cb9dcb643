"""Compares a continuous rank's process-wide state with what it was before the test."""

import contextlib
import os
import reprlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rankwise import _hardware
from rankwise._events.reports import Change
from rankwise._launch import tree

_THREAD_PATIENCE = 0.1  # seconds for a thread that is just about to end
# What torch and Python set up on first use, for their own later use.
_SELF_SET = (b"TORCHINDUCTOR_CACHE_DIR", b"TRITON_", b"KMP_", b"__KMP_", b"PYTEST_CURRENT_TEST")
_SERVICE_THREADS = ("tqdm.", "torch._inductor.")
_SERVICE_PROCESSES = (b"resource_tracker", b"torch_shm_manager", b"compile_worker")

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def _transition(before: Any, after: Any) -> str:
    return f"{_short.repr(before)} -> {_short.repr(after)}"


@dataclass(frozen=True)
class State:
    read: Callable[[], Any]
    restore: Callable[[Any], object] | None = None
    differences: Callable[[Any, Any], str] = _transition


_registered: dict[str, State] = {}
_watching: "Guard | None" = None


def register_state(
    name: str, read: Callable[[], Any], restore: Callable[[Any], object] | None = None
) -> None:
    """Have the state guard watch one more piece of process-wide state.

    `read()` is compared before and after each test of a continuous class. If it changed, the test
    is reported as a LEAK and `restore(old_value)` is called; without `restore`, or if that does
    not bring the value back, the ranks are replaced.
    """
    if not callable(read) or not (restore is None or callable(restore)):
        raise TypeError(f"register_state({name!r}) takes functions: read() and restore(old_value)")
    _registered[name] = State(lambda: _copy(read()), restore)
    if _watching is not None:
        _watching.watch(name, _registered[name])


def _copy(value: Any) -> Any:
    """Copy containers, or one that is changed in place would always equal its baseline."""
    if isinstance(value, dict):
        return {key: _copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy, value))
    if isinstance(value, sys.modules["torch"].Tensor):
        return value.detach().clone()
    return value.copy() if hasattr(value, "copy") and not isinstance(value, type) else value


def _same(before: Any, after: Any) -> bool:
    with contextlib.suppress(RuntimeError, ValueError):  # arrays have no single truth value
        return before is after or bool(before == after)
    try:
        sys.modules["torch"].testing.assert_close(before, after, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def _environment() -> dict[bytes, bytes]:
    return dict(os.environ._data)  # type: ignore[attr-defined]


def _changed_variables(before: dict[bytes, bytes], after: dict[bytes, bytes]) -> list[bytes]:
    names = {name for name, _ in before.items() ^ after.items()}
    return sorted(name for name in names if not name.startswith(_SELF_SET))


def _restore_environment(before: dict[bytes, bytes]) -> None:
    for name in _changed_variables(before, _environment()):
        if name in before:
            os.environb[name] = before[name]
        else:
            del os.environb[name]


def _new_threads(before: set[threading.Thread], after: set[threading.Thread]) -> str:
    new = [t for t in after - before if not isinstance(t, threading._DummyThread)]
    deadline = time.monotonic() + _THREAD_PATIENCE
    for thread in new:
        thread.join(max(0, deadline - time.monotonic()))
    return ", ".join(sorted(t.name for t in new if t.is_alive() and not _is_service(t)))


def _is_service(thread: threading.Thread) -> bool:
    owner = getattr(thread, "_target", None) or type(thread)
    return str(getattr(owner, "__module__", "")).startswith(_SERVICE_THREADS)


def _children() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # far quicker than /proc
    except ChildProcessError:
        return []
    return tree.children(os.getpid())


def _new_processes(before: list[int], after: list[int]) -> str:
    commands = []
    for pid in set(after) - set(before):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
            command = file.read()  # empty for a zombie
            if command and not any(service in command for service in _SERVICE_PROCESSES):
                commands.append(_short.repr(os.fsdecode(command.replace(b"\0", b" ").strip())))
    return ", ".join(commands)


def _group_differences(before: dict[str, int], after: dict[str, int]) -> str:
    gone = [f"{name} destroyed" for name in before if after.get(name) != before[name]]
    return ", ".join(gone + [f"{name} left open" for name in after if name not in before])


def _new_allocations(before: list[int], after: list[int]) -> str:
    return ", ".join(f"alloc_id {alloc_id}" for alloc_id in after if alloc_id not in before)


def _process_state() -> dict[str, State]:
    def variables(before: dict[bytes, bytes], after: dict[bytes, bytes]) -> str:
        # Names only: a value may be a secret.
        return ", ".join(map(os.fsdecode, _changed_variables(before, after)))

    return {
        "environment": State(_environment, _restore_environment, variables),
        "working directory": State(os.getcwd, os.chdir),
        "threads left running": State(lambda: set(threading.enumerate()), None, _new_threads),
        "processes left running": State(_children, None, _new_processes),
    }


def _torch_state(device: str) -> Iterator[tuple[str, State]]:
    import torch
    from torch.distributed import distributed_c10d, rpc

    from rankwise._backends.symmetric import persistent

    def groups() -> dict[str, int]:
        return {f"group {n}": id(group) for group, n in distributed_c10d._world.pg_names.items()}

    def default_device() -> Any:
        context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        return context and str(context.device)

    def determinism() -> tuple[bool, bool]:
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        return torch._C._get_deterministic_algorithms(), warns

    def set_determinism(old: tuple[bool, bool]) -> None:
        torch.use_deterministic_algorithms(old[0], warn_only=old[1])

    def attribute(owner: object, name: str) -> State:
        return State(lambda: getattr(owner, name), lambda old: setattr(owner, name, old))

    def autocast(kind: str) -> State:
        def restore(value: tuple[bool, Any]) -> None:
            torch.set_autocast_enabled(kind, value[0])
            torch.set_autocast_dtype(kind, value[1])

        return State(
            lambda: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)), restore
        )

    built_for = []
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        built_for.append(accelerator.type)
        module = torch.get_device_module(accelerator)

        def current_device() -> int:
            # Asking must not be what starts the driver.
            started = getattr(module, "is_initialized", lambda: True)()
            return int(module.current_device()) if started else 0

        yield "current device", State(current_device, module.set_device)
        if device != "cpu" and hasattr(module, "set_stream"):  # a vendor's may have no streams
            yield "current stream", State(module.current_stream, module.set_stream)
    yield "default device", State(default_device, torch.set_default_device)
    yield "default dtype", State(torch.get_default_dtype, torch.set_default_dtype)
    yield "inference mode", State(torch.is_inference_mode_enabled)
    yield "grad mode", State(torch.is_grad_enabled, torch.set_grad_enabled)
    yield "anomaly detection", State(torch.is_anomaly_enabled, torch.autograd.set_detect_anomaly)
    for kind in dict.fromkeys(("cpu", _hardware.named(device).device_type, *built_for)):
        yield f"{kind} autocast", autocast(kind)
    yield "deterministic algorithms", State(determinism, set_determinism)
    for flag in ("enabled", "deterministic", "benchmark"):
        yield f"cudnn.{flag}", attribute(torch.backends.cudnn, flag)
    yield "mkldnn.enabled", attribute(torch.backends.mkldnn, "enabled")
    precision = State(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)
    yield "float32 matmul precision", precision
    yield "intra-op threads", State(torch.get_num_threads, torch.set_num_threads)
    yield "torch function modes", State(torch._C._len_torch_function_stack)
    yield "torch dispatch modes", State(torch._C._len_torch_dispatch_stack)
    yield "process groups", State(groups, None, _group_differences)
    allocations = State(persistent.alive, persistent.retire, _new_allocations)
    yield "persistent symmetric memory left alive", allocations
    if hasattr(symmetric := torch._C._distributed_c10d._SymmetricMemory, "signal_pad_size"):
        yield "signal pad size", attribute(symmetric, "signal_pad_size")
    if rpc.is_available():
        yield "RPC running", State(rpc.api._is_current_rpc_agent_set)


class Guard:
    def __init__(self, device: str) -> None:
        self._built_in = _process_state() | dict(_torch_state(device))
        self._states: dict[str, State] = {}
        self._baseline: dict[str, Any] = {}

    def begin(self) -> None:
        from rankwise._backends.symmetric import persistent

        # Or an id that an earlier test released would come back with its old size and signals.
        persistent.retire(spared=persistent.alive())
        global _watching
        _watching = self
        self._states = self._built_in | {
            n: s for n, s in _registered.items() if n not in self._built_in
        }
        self._baseline = {name: state.read() for name, state in self._states.items()}

    def watch(self, name: str, state: State) -> None:
        if self._states.setdefault(name, state) is state:
            self.accept(name)

    def accept(self, name: str) -> None:
        """Take the present value of one piece of state as its baseline."""
        self._baseline[name] = self._states[name].read()

    def check(self) -> tuple[Change, ...]:
        """Put back what can be put back, and list what had changed."""
        with contextlib.suppress(Exception):  # the loop below deals with what cannot be compared
            if {name: state.read() for name, state in self._states.items()} == self._baseline:
                return ()
        changes = []
        for name, before in list(self._baseline.items()):
            state = self._states[name]
            if difference := _difference(state, before):
                restored = False
                if state.restore is not None:
                    with contextlib.suppress(Exception):
                        state.restore(_copy(before))
                        restored = not _difference(state, before)
                changes.append(Change(f"{name}: {difference}", restored))
        return tuple(changes)


def _difference(state: State, before: Any) -> str:
    try:
        after = state.read()
    except Exception as error:
        return f"can no longer be read ({type(error).__name__}: {error})"
    return "" if _same(before, after) else state.differences(before, after)
