"""PyTorch's own RPC and distributed autograd tests. Its wheel has them, but nothing that runs them.

They get two ranks, where PyTorch gives four, so that a small machine has a core for each.
"""

from rpc import dist_autograd_test, rpc_test
from rpc.tensorpipe_rpc_agent_test_fixture import TensorPipeRpcAgentTestFixture
from torch.testing._internal.common_distributed import MultiProcessTestCase


class TwoRanks(TensorPipeRpcAgentTestFixture, MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()


class RpcTest(rpc_test.RpcTest, TwoRanks):
    pass


class TensorPipeAgentRpcTest(rpc_test.TensorPipeAgentRpcTest, TwoRanks):
    pass


class DistAutogradTest(dist_autograd_test.DistAutogradTest, TwoRanks):
    pass
