"""The all-reduce as PyTorch's own distributed tests would write it."""

from stopwatch import lap
from torch.testing._internal import common_distributed
from workloads.collective import all_reduce_in_new_group


class TestAllReduce(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        lap()
        super().setUp()
        self._spawn_processes()

    def test_all_reduce(self):
        all_reduce_in_new_group(self.rank, self.world_size, self.file_name)
