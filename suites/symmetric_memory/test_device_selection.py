"""Allocation works whether or not the rank chose its device first.

Only a new process has made no choice, so these tests are isolated, and set up their own group.
"""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _SymmetricMemory

from rankwise import MultiProcessTestCase, parametrize
from suites.symmetric_memory import reference
from suites.symmetric_memory.reference import neighbours, pattern


class TestDeviceSelection(MultiProcessTestCase):
    def start(self, set_device):
        if set_device:
            torch.get_device_module(self.device).set_device(self.device)
        dist.init_process_group(
            dist.get_default_backend_for_device(self.device),
            store=dist.FileStore(self.file_name, self.world_size),
            rank=self.rank,
            world_size=self.world_size,
        )
        return dist.group.WORLD.group_name

    def check(self, tensor, handle):
        _, after = neighbours(self)
        self.assertEqual(tensor.device, self.device)
        tensor.copy_(pattern(self.rank, 64))
        handle.barrier()
        self.assertEqual(handle.get_buffer(after, (64,), tensor.dtype).cpu(), pattern(after, 64))
        handle.barrier()
        reference.finish_work(self)

    @parametrize("set_device", [True, False])
    def test_empty(self, set_device):
        self.start(set_device)
        self.check(*reference.shared(self, 64))

    @parametrize("set_device", [True, False])
    def test_empty_strided_p2p(self, set_device):
        tensor = reference.p2p(self, (64,), group_name=self.start(set_device))
        self.check(tensor, _SymmetricMemory.rendezvous(tensor))

    @parametrize("set_device", [True, False])
    def test_persistent(self, set_device):
        group_name = self.start(set_device)
        address = reference.p2p(self, (64,), group_name=group_name, alloc_id=42).data_ptr()
        tensor = reference.p2p(self, (64,), group_name=group_name, alloc_id=42)
        self.assertEqual(tensor.data_ptr(), address)
        self.check(tensor, _SymmetricMemory.rendezvous(tensor))
