"""Work that ranks often do. With $IMPORT_DYNAMO, the module imports what the optimizer will."""

import importlib
import json
import os

import pytest
import torch
from stopwatch import lap
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

if os.environ.get("IMPORT_DYNAMO"):
    dynamo = importlib.import_module("torch._dynamo")

pytestmark = pytest.mark.ranks(backend="gloo", **json.loads(os.environ.get("RANKS_MARKER", "{}")))


@pytest.fixture(autouse=True)
def _lap():
    lap()


def test_step():
    net = DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    net(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    assert net.module.weight.grad.eq(2).all()


def test_loader():
    assert len(list(DataLoader(list(range(8)), num_workers=2))) == 8
