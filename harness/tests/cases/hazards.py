"""Hazards in their rarer forms, and their legal likenesses. Each docstring states the verdict."""

import ctypes
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable

import rankwise

pytestmark = pytest.mark.ranks(3, continuous=True, checks="strict")
by_default = pytest.mark.ranks(3, continuous=True, checks="default")


def exchange(world, tensor, meanwhile=lambda: None):
    if world.rank == 0:
        work = dist.isend(tensor, 1)
        meanwhile()
        work.wait()
    elif world.rank == 1:
        dist.recv(tensor, 0)


def test_one_element_with_a_stride(world):
    """passed"""
    exchange(world, torch.arange(5).view(1, 5)[:, -1])


@by_default
def test_buffer_reused_in_inference_mode(world):
    r"""failed: ^hazard: rank 0 .*\[buffer-written\]"""
    with torch.inference_mode():
        exchange(world, hidden := torch.ones(4), lambda: hidden.fill_(2))


WRITES = {
    "whole": lambda flat: (flat, flat.zero_),
    "part": lambda flat: (flat[8:], flat[-1:].zero_),
    "data": lambda flat: (flat, flat.data[-1:].zero_),
    "memory": lambda flat: (flat, lambda: ctypes.memset(flat.data_ptr(), 0, 4)),  # as NumPy does
}


@by_default
@pytest.mark.parametrize("how", WRITES)
def test_large_buffer_is_written(world, how):
    r"""failed: ^hazard: rank 0 .*\[buffer-written\]"""
    exchange(world, *WRITES[how](torch.ones(1 << 19)))


@by_default
def test_root_of_a_broadcast_writes_through_data(world):
    r"""failed: ^hazard: rank 1 .*\[buffer-written\]"""
    work = dist.broadcast(weights := torch.ones(4), 1, async_op=True)
    if world.rank == 1:
        weights.data.zero_()
    work.wait()


@by_default
@rankwise.allow("buffer-written")
def test_write_that_is_allowed(world):
    """passed"""
    exchange(world, hidden := torch.ones(4), hidden.zero_)


@by_default
def test_write_before_a_skip(world):
    r"""failed: ^hazard: rank 0 .*\[buffer-written\]"""
    exchange(world, hidden := torch.ones(4), hidden.zero_)
    pytest.skip("the rest needs more ranks")


@by_default
def test_write_of_the_same_values(world):
    """passed"""
    exchange(world, hidden := torch.ones(4), lambda: hidden.fill_(1))


def test_write_of_the_same_values_is_still_a_hazard(world):
    r"""failed: ^hazard: rank 0 .*\[buffer-written\]"""
    exchange(world, hidden := torch.ones(4), lambda: hidden.fill_(1))


@by_default
def test_write_after_a_barrier(world):
    """passed"""
    work = dist.all_reduce(total := torch.ones(4), async_op=True)
    dist.barrier()
    total /= 3
    work.wait()


@by_default
def test_write_before_a_barrier(world):
    r"""failed: ^hazard: .*\[buffer-written\]"""
    dist.all_reduce(total := torch.ones(4), async_op=True)
    total /= 3
    dist.barrier()


@by_default
def test_input_of_a_functional_result_that_is_never_used(world):
    """passed"""
    functional.all_gather_tensor(own := torch.ones(4), 0, world.group)
    own.zero_()
    dist.all_reduce(own)


@by_default
def test_message_taken_as_bytes(world):
    """passed"""
    values = torch.ones(4)
    exchange(world, values.view(torch.uint8) if world.rank == 0 else values)
    exchange(world, values.view(torch.uint8) if world.rank == 1 else values)


@by_default
def test_doubtful_message_hides_no_wrong_one_at_its_line(world):
    r"""failed: ^hazard: rank 1 .* into int32.*\[message-dtype\]"""
    for dtype in (torch.uint8, torch.int32):
        exchange(world, torch.ones(4).view(dtype if world.rank == 1 else torch.float32))


def gather_by_messages(world, buffers, anyone=False):
    if world.rank == 0:
        for work in [dist.irecv(each, None if anyone else 1 + i) for i, each in enumerate(buffers)]:
            work.wait()
    else:
        dist.send(torch.ones(4), 0)


@by_default
def test_two_recvs_into_one_buffer(world):
    r"""failed: ^hazard: rank 0 .*\[buffer-written\]"""
    gather_by_messages(world, [torch.zeros(4)] * 2)


def test_recvs_into_rows_and_then_again(world):
    """passed"""
    rows = torch.zeros(2, 4).unbind()
    gather_by_messages(world, rows)
    gather_by_messages(world, rows[::-1])
    gather_by_messages(world, rows, anyone=True)


@by_default
def test_recvs_from_any_rank_leave_the_next_test_checked(world):
    r"""failed: ^hazard: rank 0 .*\[message-dtype\]"""
    gather_by_messages(world, torch.zeros(2, 4, dtype=torch.int32).unbind())


def test_recv_from_any_rank_that_is_waited_for_last(world):
    """passed"""
    if world.rank == 0:
        work = dist.irecv(torch.ones(1), tag=0)
        dist.recv(torch.ones(4), 1, tag=1)
        work.wait()
    elif world.rank == 1:
        dist.send(torch.ones(1), 0, tag=0)
        dist.send(torch.ones(4), 0, tag=1)


def images(channels_last):
    order = torch.channels_last if channels_last else torch.contiguous_format
    return torch.ones(1, 2, 3, 4).to(memory_format=order)


@by_default
def test_one_rank_has_its_channels_last(world):
    r"""failed: ^hazard: rank 1 .* with its channels last, but ranks 0, 2 .*\[shape\]"""
    dist.all_reduce(images(world.rank == 1))


def test_all_ranks_have_their_channels_last(world):
    """passed"""
    dist.all_reduce(images(True))


@by_default
def test_channels_last_that_moves_no_element(world):
    """passed"""
    order = torch.channels_last if world.rank == 1 else torch.contiguous_format
    for shape in ((2, 1, 3, 4), (2, 3, 1, 1)):
        dist.all_reduce(torch.ones(shape).to(memory_format=order))


def test_differentiable_reductions_cross(world):
    r"""failed: ^hazard: rank 2 .*\[call-site\]"""
    loss, accuracy = torch.ones(1, requires_grad=True), torch.zeros(1)
    if world.rank == 2:
        differentiable.all_reduce(accuracy)
    else:
        differentiable.all_reduce(loss)


def test_threads_that_a_torch_future_orders(world):
    """passed"""
    future = torch.futures.Future()
    thread = threading.Thread(target=lambda: future.set_result(dist.barrier()))
    thread.start()
    future.wait()
    dist.barrier()
    thread.join()
