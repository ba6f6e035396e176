"""PyTorch's own tests of the distributed optimizer, on two ranks as in test_torch_rpc.py."""

from rpc import dist_optimizer_test
from rpc.tensorpipe_rpc_agent_test_fixture import TensorPipeRpcAgentTestFixture
from torch.testing._internal.common_distributed import MultiProcessTestCase


class DistOptimizerTest(
    dist_optimizer_test.DistOptimizerTest, TensorPipeRpcAgentTestFixture, MultiProcessTestCase
):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()
