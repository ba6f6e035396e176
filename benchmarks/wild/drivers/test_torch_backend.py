"""PyTorch's own tests of a process group. They read the variables BACKEND and WORLD_SIZE."""

from distributed import distributed_test


class BackendTest(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
