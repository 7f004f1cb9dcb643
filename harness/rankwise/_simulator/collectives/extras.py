"""What else a build with NCCL or XCCL has. Left out, it would fail as if the test were at fault."""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from rankwise import _patches
from rankwise._simulator.collectives.options import NCCL_TIMEOUT
from rankwise._simulator.collectives.rules import Rules
from rankwise._simulator.collectives.steps import memory
from rankwise._simulator.core.gaps import not_simulated, refusing

__tracebackhide__ = True

NCCL_VERSION = (2, 29, 7)

_NATIVE = "torch._C._distributed_c10d"
_IN_ONE_PROCESS = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter"),
    *("unique_id", "init_rank"),
)


def _hash_tensors(tensors: Sequence[torch.Tensor]) -> int:
    """torch logs this for pickled objects when TORCH_DISTRIBUTED_DEBUG is DETAIL."""
    return zlib.crc32(b"".join(memory(tensor.contiguous()) for tensor in tensors))


def _choosing(rules: Rules, original: Any) -> Any:
    def set_backend(name: str) -> None:
        if rules.is_nccl and name in ("NCCL", "NVSHMEM"):
            not_simulated(f"the {name} backend of symmetric memory")
        if name != rules.device_type.upper():
            original(name)

    return staticmethod(set_backend)


def install(rules: Rules) -> None:
    name = rules.name
    for function in (f"_dump_{name}_trace", f"_reset_fr_recording_{name}"):
        _patches.put(f"{_NATIVE}:{function}", refusing(f"{name}'s flight recorder"))
    _patches.wrap(f"{_NATIVE}:_SymmetricMemory.set_backend", functools.partial(_choosing, rules))
    pools = staticmethod(refusing("memory pools"))
    _patches.put(f"{_NATIVE}:_SymmetricMemory.get_mempool_allocator", pools)
    if rules.is_nccl:
        _install_nccl()


def _install_nccl() -> None:
    major, minor, patch = NCCL_VERSION
    _patches.put("torch._C:_nccl_version", lambda: major << 32 | minor << 16 | patch)
    _patches.put("torch._C:_nccl_version_suffix", lambda: b"")
    _patches.put(f"{_NATIVE}:_hash_tensors", _hash_tensors)
    _patches.put(f"{_NATIVE}:_dump_nccl_trace_json", refusing("nccl's flight recorder"))
    for owner in ("distributed_c10d", "constants"):
        _patches.put(f"torch.distributed.{owner}:default_pg_nccl_timeout", NCCL_TIMEOUT)
    # nn.DataParallel asks first, and does without.
    _patches.put("torch.cuda.nccl:is_available", lambda tensors: False)
    for function in _IN_ONE_PROCESS:
        _patches.put(f"torch.cuda.nccl:{function}", refusing(f"torch.cuda.nccl.{function}"))
