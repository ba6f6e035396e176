"""Each rank captures its own stderr, and expects to find there what its neighbour's call printed.

A rank's own call returning says nothing about the call that it receives. That one runs in
an RPC thread, and may print before the rank has swapped sys.stderr, or after it has put
it back. Every rank can fail in the same way, at the same line.

Source: the two commented barriers in PyTorch's RpcTest.test_py_raise_in_user_func
Window: test_rpc_capture.py: with contextlib.redirect_stderr(io.StringIO()) as captured:
Window: test_rpc_capture.py: reply = rpc.rpc_async(neighbour, complain)
Window: test_rpc_capture.py: raise ValueError(COMPLAINT)
Must: stderr
Forced by: Holding one rank before it starts to capture, or before it makes its call, until the other has finished.
"""

import contextlib
import io
import os

import torch.distributed as dist
from torch.distributed import rpc
from torch.testing._internal.common_distributed import MultiProcessTestCase

COMPLAINT = "no such shard"


def complain():
    raise ValueError(COMPLAINT)  # the callee's RPC thread prints this to its sys.stderr


class TestCapture(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = "lo"
        self._spawn_processes()

    def exchange(self, meet):
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{self.file_name}")
        neighbour = f"worker{1 - self.rank}"
        rpc.init_rpc(
            f"worker{self.rank}", rank=self.rank, world_size=2, rpc_backend_options=options
        )
        with contextlib.redirect_stderr(io.StringIO()) as captured:
            meet()
            reply = rpc.rpc_async(neighbour, complain)
            with self.assertRaises(ValueError):
                reply.wait()
            meet()
        self.assertTrue(COMPLAINT in captured.getvalue())
        rpc.shutdown()

    def test_racy(self):
        self.exchange(meet=lambda: None)

    def test_fixed(self):
        store = dist.PrefixStore("group", dist.FileStore(self.file_name + ".group", 2))
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
        self.exchange(meet=dist.barrier)
