"""Brings a rank's process group and RPC up, and takes them down in a safe order."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import rpc

from rankwise._hardware import backend_for
from rankwise._rank import gloo
from rankwise._rank.member import Member


def select_device(member: Member) -> None:
    device = member.device
    if device.type != "cpu":
        torch.get_device_module(device.type).set_device(device)


def start_group(member: Member, backend: str | None = None, **options: Any) -> None:
    seat = member.seat
    select_device(member)
    dist.init_process_group(
        backend or backend_for(seat.device),
        store=dist.FileStore(f"{seat.folder}/group", seat.size),
        rank=seat.rank,
        world_size=seat.size,
        **options,
    )
    hold_group(member)


def hold_group(member: Member) -> None:
    """Keep this rank, and its group, until every peer has finished the test."""
    member.holds = True
    member.at_quit(stop_group)


def stop_group() -> None:
    if dist.is_initialized():
        with gloo.closing_promptly():
            dist.destroy_process_group()


def start_rpc(member: Member) -> None:
    seat = member.seat
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{seat.folder}/rpc",
        num_worker_threads=8,
        # TensorPipe's other transports and channels probe for InfiniBand, which slows each start.
        _transports=["shm", "uv"],
    )
    if seat.device == "cuda":  # the only accelerator whose tensors TensorPipe carries
        for peer in range(seat.size):
            options.set_device_map(f"worker{peer}", {seat.rank: peer, peer: seat.rank})
    rpc.init_rpc(
        f"worker{seat.rank}", rank=seat.rank, world_size=seat.size, rpc_backend_options=options
    )
    member.holds = True
    member.at_quit(_stop_rpc)


def _stop_rpc() -> None:
    if rpc.api._is_current_rpc_agent_set():
        rpc.shutdown()
