"""An allocation with an `alloc_id` keeps its memory. Each test here finds the id unused."""

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _SymmetricMemory

from rankwise import MultiProcContinuousTest
from suites.symmetric_memory import reference
from suites.symmetric_memory.reference import neighbours, pattern


class TestPersistent(MultiProcContinuousTest):
    def allocate(self, size, alloc_id=42):
        group_name = dist.group.WORLD.group_name
        return reference.p2p(self, (size,), group_name=group_name, alloc_id=alloc_id)

    def test_same_address_and_contents_again(self):
        address = self.allocate(32).copy_(pattern(self.rank, 32)).data_ptr()
        bystander = reference.p2p(self, (32,)).zero_()
        again = self.allocate(32)
        self.assertEqual(again.data_ptr(), address)
        self.assertNotEqual(bystander.data_ptr(), address)
        self.assertEqual(again.cpu(), pattern(self.rank, 32))

    def test_refused_while_the_tensor_or_a_view_is_alive(self):
        tensor = self.allocate(48)
        with pytest.raises(RuntimeError, match=r"alloc_id == 42 .* still active"):
            self.allocate(48)
        view = tensor[8:]
        del tensor
        with pytest.raises(RuntimeError, match="still active"):
            self.allocate(48)
        del view
        self.assertEqual(self.allocate(48).numel(), 48)

    def test_refused_with_another_size(self):
        self.allocate(16)
        with pytest.raises(RuntimeError, match="different from the size of a previous allocation"):
            self.allocate(24)

    def test_ids_have_memory_of_their_own(self):
        first, second = self.allocate(8).fill_(1), self.allocate(8, alloc_id=43).fill_(2)
        self.assertEqual((first.sum().item(), second.sum().item()), (8, 16))

    def test_rendezvous_outlives_the_tensor(self):
        _, after = neighbours(self)
        first = _SymmetricMemory.rendezvous(self.allocate(64))
        tensor = self.allocate(64).copy_(pattern(self.rank, 64))
        second = _SymmetricMemory.rendezvous(tensor)
        self.assertEqual(second.buffer_ptrs, first.buffer_ptrs)
        second.barrier()
        self.assertEqual(first.get_buffer(after, (64,), torch.float32).cpu(), pattern(after, 64))
        reference.meet(self)
