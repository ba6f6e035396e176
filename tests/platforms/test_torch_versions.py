"""What other versions and builds of torch spell or do otherwise."""

from types import SimpleNamespace

import pytest

from pytest_raceprobe.agent.adapters.torch import accesses, cuda
from pytest_raceprobe.model.trace import Verb
from pytest_raceprobe.plugin.kept import rebuilding
from pytest_raceprobe.system import kernel

MISSING_WAIT = """
    import time
    import pytest, torch, torch.distributed as dist

    @pytest.mark.filterwarnings("ignore")
    @pytest.mark.raceprobe(10, explain=0, stop_after=1, strategy="reverse,overtake")
    @pytest.mark.ranks(2, backend="gloo")
    def test_it():
        output = torch.zeros(1)
        work = dist.{name}({arguments}, async_op=True)
        time.sleep(0.1)
        seen = output.sum().item()
        work.wait()
        assert seen == 2
"""


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("reduce_scatter_single", "output, torch.ones(2)"), ("all_reduce", "output.add_(1)")],
)
def test_a_missing_wait_is_found(project, name, arguments):
    if not hasattr(pytest.importorskip("torch.distributed"), name):
        pytest.skip(f"this torch has no {name}")
    run = project.run(MISSING_WAIT.format(name=name, arguments=arguments), "--race-seed=1")
    assert run.finding["summary"].startswith("AssertionError in rank"), run.out


def accesses_of(groups, name, *args, **named):
    """What the adapter records for a call, as it begins and as it returns."""
    later = []
    call = SimpleNamespace(name=name, args=args, argument=named.get, on_return=later.append)
    describe = groups.message if name.endswith(("send", "recv")) else groups.collective
    return [*describe(call), *later]


@pytest.fixture
def groups(rank):
    groups = accesses._Groups()
    groups.begin()
    return groups


@pytest.mark.torch
@pytest.mark.ranks(3, backend="gloo")
def test_a_receiver_that_is_numbered_in_its_group_is_known_by_its_rank(groups):
    import torch.distributed as dist

    group = dist.new_group([1, 2])
    if dist.get_rank() > 0:
        sent = accesses_of(groups, "send", group=group, group_dst=1)
        assert [one.label for one in sent if one.verb is Verb.SENDS_TO] == ["rank 2"]
    dist.barrier()


@pytest.mark.torch
@pytest.mark.ranks(1, backend="gloo")
def test_each_tensor_of_a_list_stays_shared_with_its_collective(groups, monkeypatch):
    import torch

    monkeypatch.setattr(accesses.arrays, "access", lambda use: SimpleNamespace(mode="read"))
    *given, other = (torch.ones(1) for _ in range(3))
    issued = accesses_of(groups, "all_reduce_coalesced", given, async_op=True)[-1]

    def shared(tensor):
        _, *lent = groups.tensor(SimpleNamespace(thing=tensor, label="tensor"))
        return [one.resource for one in lent]

    assert list(map(shared, [*given, other])) == [[issued.resource], [issued.resource], []]


@pytest.mark.torch
@pytest.mark.ranks(1, backend="gloo")
@pytest.mark.parametrize(("backend", "orders"), [("gloo", True), ("cpu:gloo,cuda:nccl", False)])
def test_a_call_on_nccl_orders_nothing_on_the_host(groups, monkeypatch, backend, orders):
    import torch
    from torch.distributed import distributed_c10d as c10d

    class OnGpu(torch.Tensor):
        is_cuda = True

    monkeypatch.setattr(cuda, "has_started", lambda: True)
    monkeypatch.setitem(c10d._world.pg_map, c10d.GroupMember.WORLD, (backend, None))
    for name in ("all_reduce", "recv"):
        modes = [one.mode for one in accesses_of(groups, name, OnGpu(1))]
        assert ("receive" in modes) == orders
    assert "receive" in [one.mode for one in accesses_of(groups, "all_reduce", torch.ones(1))]


@pytest.mark.parametrize("name", ["MultiProcContinuousTest", "MultiProcContinousTest"])
def test_a_class_that_keeps_its_ranks_goes_on_under_either_spelling(name):
    case = type("TestIt", (type(name, (), {"poison_pill": True}),), {})
    rebuilding.let_class_go_on(SimpleNamespace(cls=case))
    assert case.poison_pill is False


@pytest.mark.parametrize(
    ("file", "has_started"),
    [("/dev/nvidia-uvm", True), ("/dev/kfd", True), ("/dev/nvidiactl", False)],
)
def test_a_driver_is_seen_whichever_library_started_it(monkeypatch, file, has_started):
    monkeypatch.setattr(kernel, "_open_files", lambda pid: ["/dev/null", file])
    assert kernel.has_started_a_gpu_driver() == has_started
