"""A process exits while autograd's device thread is still starting, so its shutdown is never logged.

Unlike the project's example, this sets no CPU affinity, switch interval or strategy.

Source: pytorch/pytorch#85259
Must: pt_autograd_0
Window: <string>: torch.ones(1, requires_grad=True).sum().backward()
Forced by: Holding pt_autograd_0 at its start until the process has exited.
"""

import os
import subprocess
import sys

REGISTER = """
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
_setup_privateuseone_for_python_backend(rename="toy")
"""

ON_CPU = """
torch.ones(1, requires_grad=True).sum().backward()
"""

ON_DEVICE = """
def on_device():
    return torch._C._acc.create_empty_tensor((1,), torch.float32)

class ToDevice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return on_device()

    @staticmethod
    def backward(ctx, grad):
        return torch.ones(1)

output = ToDevice.apply(torch.ones(1, requires_grad=True))
torch.autograd.Variable._execution_engine.run_backward(
    (output,), (on_device(),), False, False, (), allow_unreachable=True, accumulate_grad=True
)
"""


def check(backward, wait_seconds):
    env = os.environ | {
        "PYTORCH_API_USAGE_STDERR": "1",
        "TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT": str(wait_seconds),
    }
    done = subprocess.run(
        [sys.executable, "-c", REGISTER + backward], env=env, capture_output=True, text=True
    )
    assert "torch.autograd.thread_shutdown" in done.stderr


def test_racy():
    check(ON_CPU, wait_seconds=1)


def test_fixed():
    check(ON_DEVICE, wait_seconds=10)
