"""Tests on simulated cuda that meet what is not simulated. Each is judged by how it ends."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)


def own_kernel():
    return torch.cuda._compile_kernel('extern "C" __global__ void idle() {}', "idle")


def has_kernel():
    try:
        own_kernel()
    except Exception:
        return False
    return True


def test_no_gap(world):
    """passed"""


def test_no_fallback(world):
    """skipped: ^not simulated: custom kernels\\n"""
    own_kernel()


def test_right_fallback(world):
    """passed"""
    assert not has_kernel()


def test_wrong_fallback(world):
    """failed: ^rank 0 .and rank 1. failed: AssertionError: wrong sum"""
    assert has_kernel(), "wrong sum"


def test_fallback_fails_in_the_handler(world):
    """failed: ZeroDivisionError"""
    try:
        own_kernel()
    except NotImplementedError:
        print(1 / 0)


def test_assertion_quotes_the_gap(world):
    """failed: wrong sum"""
    try:
        own_kernel()
    except NotImplementedError as error:
        raise AssertionError(f"wrong sum after {error}") from error


def test_fallback_mismatches(world):
    """failed: \\[reduce-op\\]"""
    op = dist.ReduceOp.MAX if world.rank or has_kernel() else dist.ReduceOp.SUM
    dist.all_reduce(torch.ones(1, device=world.device), op)
    own_kernel()


def test_peer_fails(world):
    """failed: rank 1 failed: ValueError"""
    if world.rank:
        raise ValueError
    own_kernel()


def test_wrapped(world):
    """skipped: ^not simulated: custom kernels\\n"""
    try:
        own_kernel()
    except NotImplementedError as error:
        raise ImportError("the extension is missing") from error


def test_in_backward(world):
    """skipped: ^not simulated: custom kernels\\n"""
    weight = torch.ones(1, device=world.device, requires_grad=True)
    weight.register_hook(lambda _: own_kernel())
    weight.sum().backward()


def test_in_place_of_the_error_that_is_sought(world):
    """skipped: ^not simulated: custom kernels\\n"""
    with pytest.raises(RuntimeError, match="syntax error"):
        own_kernel()
