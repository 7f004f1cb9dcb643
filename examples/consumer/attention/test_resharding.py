import resharding
import torch

from rankwise import MultiProcContinuousTest


class TestResharding(MultiProcContinuousTest):
    def test_each_rank_gets_its_heads_of_every_token(self):
        whole = torch.arange(8.0 * 4 * 3, device=self.device).reshape(8, 4, 3)
        tokens = whole.chunk(self.world_size, dim=0)[self.rank]
        heads = whole.chunk(self.world_size, dim=1)[self.rank]
        self.assertEqual(resharding.tokens_to_heads(tokens), heads)
