"""Moves attention's activations between the two layouts of sequence parallelism."""

import torch
import torch.distributed as dist
from einops import rearrange


def tokens_to_heads(local: torch.Tensor) -> torch.Tensor:
    """From every head of this rank's tokens, to this rank's heads of every token."""
    outgoing = rearrange(local, "t (rank h) d -> rank t h d", rank=dist.get_world_size())
    incoming = local.new_empty(outgoing.shape)
    dist.all_to_all_single(incoming, outgoing.contiguous())
    return rearrange(incoming, "rank t h d -> (rank t) h d")
