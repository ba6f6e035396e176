"""PyTorch's own tests of DDP under distributed autograd, which fix the number of ranks at six."""

from distributed import ddp_under_dist_autograd_test
from distributed.rpc.tensorpipe_rpc_agent_test_fixture import TensorPipeRpcAgentTestFixture
from torch.testing._internal.common_distributed import MultiProcessTestCase


class DdpTest(
    ddp_under_dist_autograd_test.DdpUnderDistAutogradTest,
    TensorPipeRpcAgentTestFixture,
    MultiProcessTestCase,
):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
