"""A process exits while autograd's device thread is still starting.

The first backward pass starts a thread per device, and each logs its shutdown as the process
exits. A backward on the CPU doesn't wait for them. If one is still starting at exit, the engine
waits out its limit and the line never comes. The fix is to run the backward on the device.

This needs a full interpreter exit, hence the subprocess: fork and forkserver children leave by
os._exit and always lose the line.

Source: pytorch/pytorch#85259
"""

import os
import subprocess
import sys

import pytest

registration = pytest.importorskip("torch.utils.backend_registration")

pytestmark = pytest.mark.skipif(
    not hasattr(registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch can't register a device from Python, so it starts no device thread",
)

# A CPU build starts no device thread until a device is registered.
REGISTER_DEVICE = """
import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend(rename="toy")
"""

BACKWARD_ON_CPU = """
torch.ones(1, requires_grad=True).sum().backward()
"""

# The device has no kernels, so this goes around every operator, and around backward()'s checks.
BACKWARD_ON_DEVICE = """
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


def check_shutdown_is_logged(backward, wait_seconds):
    env = os.environ | {
        "PYTORCH_API_USAGE_STDERR": "1",
        "TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT": str(wait_seconds),
    }
    command = [sys.executable, "-c", REGISTER_DEVICE + backward]
    stderr = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    logged = "torch.autograd.thread_shutdown" in stderr
    assert logged, "the device thread never logged its shutdown"


@pytest.mark.xfail(reason="the device thread is still starting at exit")
@pytest.mark.raceprobe(trials=30, stop_after=1, explain="3m")
def test_racy():
    # A failure waits out the whole limit. It can't be 0, which skips the shutdown.
    check_shutdown_is_logged(BACKWARD_ON_CPU, wait_seconds=1)


@pytest.mark.raceprobe(trials=8)
def test_fixed():
    check_shutdown_is_logged(BACKWARD_ON_DEVICE, wait_seconds=10)
