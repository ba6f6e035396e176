"""A process exits while autograd's device thread is still starting.

The first backward pass starts a thread per device, and each logs its shutdown as the process
exits. A backward on the CPU doesn't wait for them. If one is still starting at exit, the engine
waits out its limit and the line never comes. The fix is to run the backward on the device.

This needs a full interpreter exit, hence ranks.python: fork and forkserver children leave by
os._exit and always lose the line.

Source: pytorch/pytorch#85259
"""

import os

import pytest

registration = pytest.importorskip("torch.utils.backend_registration")

pytestmark = [
    pytest.mark.skipif(
        not hasattr(registration, "_setup_privateuseone_for_python_backend"),
        reason="this torch can't register a device from Python, so it starts no device thread",
    ),
    pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux's CPU affinity"),
    # The ranks don't talk: two give two chances in the time that one takes to import torch.
    pytest.mark.ranks(2),
]

# On an idle machine the new thread nearly always wins. A busy CI runner is more like this.
SHARE_ONE_CPU = """
import os, sys

cpus = sorted(os.sched_getaffinity(0))
os.sched_setaffinity(0, {cpus[int(os.environ["RANK"]) % len(cpus)]})
sys.setswitchinterval(1)
"""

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


def check_shutdown_is_logged(ranks, backward, wait_seconds):
    env = {
        "PYTORCH_API_USAGE_STDERR": "1",
        "TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT": str(wait_seconds),
    }
    results = ranks.python(REGISTER_DEVICE + SHARE_ONE_CPU + backward, env=env)
    logged = all("torch.autograd.thread_shutdown" in result.stderr for result in results)
    assert logged, "the device thread never logged its shutdown"


# A pause gives the thread time to start and so hides the race, hence a strategy that has none.
# That is also how the line is found: a delay after it prevents the failure, and one before doesn't.
@pytest.mark.xfail(reason="the device thread is still starting at exit")
@pytest.mark.raceprobe(trials=8, strategy="native", explain="5m")
def test_racy(ranks):
    # A failure waits out the whole limit. It can't be 0, which skips the shutdown.
    check_shutdown_is_logged(ranks, BACKWARD_ON_CPU, wait_seconds=1)


@pytest.mark.raceprobe(trials=3, jitter="off")
def test_fixed(ranks):
    check_shutdown_is_logged(ranks, BACKWARD_ON_DEVICE, wait_seconds=10)
