"""Cases for test_dry_run.py, which runs them dry on cards of 16 GiB."""

import copy
import itertools
import os
import socket
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import rankwise
from rankwise import _simulator

LARGE = 1 << 28  # floats, which make 1 GiB


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def steps(device):
    """An endless loop of training."""
    weight = nn.Parameter(torch.zeros(1 << 20, device=device))
    optimizer = torch.optim.SGD([weight], 0.1)
    for step in itertools.count():
        yield step
        weight.sum().backward()
        optimizer.step()


@pytest.mark.ranks(2)
def test_large_tensors_take_no_memory(world):
    """passed"""
    before = resident()
    host = torch.randn(LARGE)
    card = copy.deepcopy(host.to(world.device)).mul_(2)
    dist.all_reduce(card)
    outer = torch.ones(1 << 14, 1, device=world.device) @ torch.ones(
        1, 1 << 14, device=world.device
    )
    assert outer.shape == (1 << 14, 1 << 14)
    for weights in card[: 3 << 19].view(3, 128, 4096):
        nn.init.trunc_normal_(weights)
    assert card.cpu().pin_memory().shape == (LARGE,)
    assert torch.cuda.memory_allocated() == 2 << 30
    assert resident() - before < 256 << 20


@pytest.mark.ranks(3)
def test_small_tensors_are_true(world):
    """passed"""
    rank, device = world.rank, world.device
    torch.ones(LARGE, device=device).sum()  # whose memory the next tensors may get
    mine = torch.arange(3.0, device=device) + 10 * rank
    dist.all_reduce(total := mine.clone())
    assert total.tolist() == [30, 33, 36]
    dist.all_reduce(total := mine.clone(), dist.ReduceOp.AVG)
    assert total.tolist() == pytest.approx([10, 11, 12])
    dist.all_to_all_single(dealt := torch.empty_like(mine), mine)
    assert dealt.tolist() == [rank, 10 + rank, 20 + rank]
    dist.reduce_scatter_tensor(share := mine.new_empty(1), mine)
    assert share.item() == 30 + 3 * rank
    dist.scatter(share, list(mine.split(1)) if rank == 1 else None, 1)
    assert share.item() == 10 + rank
    dist.gather(share, parts := list(dealt.split(1)) if rank == 2 else None, 2)
    assert rank != 2 or torch.cat(parts).tolist() == [10, 11, 12]
    dist.all_gather_object(names := [None] * 3, "x" * 50_000 * rank)
    assert list(map(len, names)) == [0, 50_000, 100_000]
    dist.broadcast_object_list(box := [{"from": rank}], 1)
    assert box == [{"from": 1}]
    if rank < 2:
        (dist.recv if rank else dist.send)(mine, 1 - rank)
        assert mine.tolist() == [0, 1, 2]
    tokens = torch.arange(1 << 20, device=device)
    assert tokens.sum().item() == (1 << 19) * ((1 << 20) - 1)


@pytest.mark.ranks(2)
def test_reads(world):
    """passed"""
    data = torch.ones(LARGE if world.rank else 4, device=world.device)
    loss = data.mean()
    loss.item()  # read on rank 1
    dist.all_reduce(loss)
    assert loss.isfinite()  # read on ranks 0, 1
    data[:2].tolist()  # read on rank 1
    data[:2].cpu().numpy()  # read on rank 1
    data[data > 0]  # read on rank 1
    assert loss.zero_().add(2).item() == 2


def loads(device):
    scores = torch.randn(8192, 64, device=device)
    return scores.softmax(-1).topk(2).indices.flatten().bincount(minlength=64).tolist()


@pytest.mark.ranks(1)
def test_routing(world):
    """passed"""
    worst = os.environ.get("RANKWISE_DRY_RUN_ROUTING") == "worst"
    assert loads(world.device) == ([8192] * 2 + [0] * 62 if worst else [256] * 64)


@pytest.mark.ranks(1)
def test_fused_kernels_hold_no_scores(world):
    """passed"""
    query = torch.randn(1, 32, 1 << 15, 128, device=world.device, dtype=torch.bfloat16)
    query.requires_grad_()
    nn.functional.scaled_dot_product_attention(query, query, query).sum().backward()
    assert torch.cuda.max_memory_allocated() < 8 * query.nbytes
    convolve = nn.Conv2d(3, 64, 7, 2, 3, device=world.device)
    images = convolve(torch.randn(64, 3, 224, 224).to(world.device))
    images.sum().backward()
    assert images.shape == (64, 64, 112, 112)


@pytest.mark.ranks(2)
def test_checkpoint(world):
    """passed"""
    model = fully_shard(nn.Linear(8192, 8192, device=world.device))
    state = {name: each.full_tensor() for name, each in model.state_dict().items()}
    torch.save(state, path := f"rank{world.rank}.pt")
    assert os.path.getsize(path) < 1 << 20
    assert torch.load(path, "cpu")["weight"].shape == (8192, 8192)
    # This is how Python announces a connection. None is made.
    with socket.socket() as end, pytest.raises(PermissionError, match="made-up weights"):
        sys.audit("socket.connect", end, ("192.0.2.1", 443))


@pytest.mark.ranks(4, nodes=2)
def test_traffic(world):
    """passed"""
    pair, _ = dist.new_subgroups(2)
    data = torch.ones(1 << 20, device=world.device)
    for _ in steps(world.device):
        dist.all_reduce(data)
        dist.broadcast(data, group=pair, group_src=0)


@pytest.mark.ranks(2)
def test_a_prefetch_is_cut_off_by_the_stop(world):
    """passed"""
    data, group = (
        torch.ones(4, device=world.device),
        dist.new_group(timeout=timedelta(seconds=0.01)),
    )
    work = dist.all_reduce(data, group=group, async_op=True)
    for _ in steps(world.device):
        work.wait()
        work = dist.all_reduce(data, group=group, async_op=True)


@pytest.mark.ranks(2)
def test_a_rank_without_an_optimizer(world):
    """passed"""
    for _ in steps(world.device) if world.rank else itertools.count():
        dist.broadcast(batch := torch.ones(4, device=world.device), 0)
        batch.tolist()


@pytest.mark.ranks(4)
def test_one_rank_skips_a_collective(world):
    """failed: ^[a-z ]+: rank 3"""
    for step in steps(world.device):
        if (world.rank, step) != (3, 2):
            dist.all_reduce(torch.ones(LARGE, device=world.device))


@pytest.mark.ranks(3)
def test_each_part_of_a_list_has_its_own_truth(world):
    """passed"""
    rank, sizes = world.rank, (1, 2, 3, 1 << 20)
    parts = [torch.full([size], rank + 1.0, device=world.device) for size in sizes]
    dist.reduce_scatter(total := torch.empty_like(parts[rank]), parts[:3])
    assert total.tolist() == [6] * sizes[rank] and _simulator.has_true_values(total)
    gathered = [torch.empty_like(parts[each]) for each in (0, 1, 3)]
    dist.all_gather(gathered, [parts[0], parts[1] * parts[3].mean(), parts[3]][rank])
    torch.cuda.synchronize()
    assert list(map(_simulator.has_true_values, gathered)) == [True, False, False]
    assert gathered[0].item() == 1


@pytest.mark.ranks(3)
def test_an_uneven_split(world):
    """failed: rank 2 .*all_gather"""
    share = torch.ones(LARGE + 1, device=world.device).chunk(3)[world.rank]
    dist.all_gather_into_tensor(share.new_empty(3 * len(share)), share)
    torch.cuda.synchronize()


@pytest.mark.ranks(2)
def test_both_send_first(world):
    """failed: ^deadlock: rank 0 waits in send to rank 1"""
    dist.barrier()
    dist.send(torch.ones(LARGE, device=world.device), 1 - world.rank)


@pytest.mark.ranks(1)
def test_shapes_that_do_not_fit(world):
    """failed: same reduction dim|cannot be multiplied"""
    torch.ones(8192, 8192, device=world.device) @ torch.ones(4096, 8192, device=world.device)


@pytest.mark.ranks(2)
def test_rank_0_gathers_the_state_dict(world):
    """failed: ^rank 0 failed: .*Card 0 is [\\d.]+ .iB short at dry_run.py"""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(1 << 14, 1 << 14) for _ in range(14)))
    state = fully_shard(model).to_empty(device=world.device).state_dict()
    kept = []
    for each in state.values():
        kept.append(each.full_tensor() if world.rank == 0 else each.full_tensor().shape)


def _train(rank):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    for _ in steps("cuda"):
        dist.barrier()


def test_spawn():
    """passed"""
    assert rankwise.spawn(_train, nprocs=2) == [None, None]
