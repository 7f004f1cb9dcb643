"""A ShardedTensor and a plain tensor seen alike, as boxes of one global tensor."""

from typing import Any, NamedTuple

from rankwise._assertions import kinds


class Box(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, shard_metadata: Any) -> "Box":
        return cls(tuple(shard_metadata.shard_offsets), tuple(shard_metadata.shard_sizes))

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.offsets, self.sizes, strict=True))

    def __str__(self) -> str:
        return f"[{', '.join(f'{side.start}:{side.stop}' for side in self.slices())}]"


class Pieces:
    """The parts of a tensor that this rank can read without talking to another."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self.is_sharded = kinds.is_sharded(tensor)
        if self.is_sharded:
            metadata = tensor.metadata()
            self.size, self.dtype = tuple(metadata.size), metadata.tensor_properties.dtype
            self.local = {Box.of(shard.metadata): shard.tensor for shard in tensor.local_shards()}
            self._check_local_shards()
        else:
            self.size, self.dtype = tuple(tensor.shape), tensor.dtype

    def layout(self, *, devices: bool) -> list[str]:
        """Every shard's box and owner. Their order in the metadata has no meaning."""
        shards = sorted(self._tensor.metadata().shards_metadata, key=Box.of)
        return [f"{Box.of(shard)} on {_owner(shard.placement, devices)}" for shard in shards]

    def part(self, box: Box) -> Any:
        if not self.is_sharded:
            return self._tensor[box.slices()]
        if box not in self.local:
            raise ValueError(f"Only one of the ShardedTensors holds {box} on this rank")
        return self.local[box]

    def _check_local_shards(self) -> None:
        """Refuse a tensor that has lost a shard: what is left of it would compare equal."""
        import torch.distributed as dist

        shards = self._tensor.metadata().shards_metadata
        rank = dist.get_rank() if dist.is_initialized() else -1
        here = {Box.of(s) for s in shards if s.placement and s.placement.rank() == rank}
        # torch has no public way to ask whether a placement by worker name means this process.
        maybe_here = {Box.of(s) for s in shards if not s.placement or s.placement.rank() is None}
        if rank >= 0 and not here <= self.local.keys() <= here | maybe_here:
            raise ValueError(
                f"The ShardedTensor's metadata places {sorted(map(str, here))} on rank {rank}, "
                f"but its local shards are {sorted(map(str, self.local))}"
            )


def _owner(placement: Any, with_device: bool) -> str:
    if placement is None or with_device:
        return str(placement)
    return str(placement.worker_name() or f"rank:{placement.rank()}")
