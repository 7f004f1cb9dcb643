"""Inputs that any rank can work out for any other, and what a collective should make of them."""

import functools

import torch
import torch.distributed as dist

_COMBINE = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def sample(case, rank, *shape, dtype=torch.float32):
    """Whole numbers, so that no result depends on the order of a reduction."""
    generator = torch.Generator().manual_seed(rank)
    if dtype is torch.bool:
        values = torch.randint(0, 2, shape, generator=generator)
    elif dtype.is_complex:
        values = torch.complex(*torch.randint(-4, 5, (2, *shape), generator=generator).double())
    elif dtype.is_floating_point:
        values = torch.randint(-4, 5, shape, generator=generator)
    else:
        # The whole range: sums wrap, and unsigned values have their top bit set.
        limits = torch.iinfo(dtype)
        values = torch.randint(limits.min, limits.max, shape, generator=generator)
    return values.to(case.device, dtype)


def samples(case, *shape, dtype=torch.float32):
    return [sample(case, rank, *shape, dtype=dtype) for rank in range(case.world_size)]


def reduced(op, tensors):
    if op == "AVG":
        return reduced("SUM", tensors) / len(tensors)
    return functools.reduce(_COMBINE[op], tensors)


def same(case, actual, expected):
    case.assertEqual(actual, expected, rtol=0, atol=0)


def check_group(case, group, ranks):
    """The group has these members, and a collective in it reaches all of them and no others."""
    case.assertEqual(dist.get_process_group_ranks(group), list(ranks))
    bits = torch.tensor([1 << case.rank], device=case.device)
    dist.all_reduce(bits, group=group)
    case.assertEqual(bits.item(), sum(1 << rank for rank in ranks))
