"""One rank leaves init_rpc while another is still inside it.

init_rpc ends with a round of RPCs. A follower is released before its reply to the leader is sent,
so if it shuts down at once the leader raises "Followers [...] timed out in _all_gather ... EOF".
torch fixed that with a closing barrier, which test_racy takes out, in the rank's memory only.

The barrier doesn't cover what a rank does after init_rpc. test_racy_late_globals needs no patch:
a rank calls a peer that is already serving, but has yet to set the globals that the call reads.

Source: pytorch/pytorch#45088
"""

import inspect
import types

import pytest

dist = pytest.importorskip("torch.distributed")
rpc = pytest.importorskip("torch.distributed.rpc")

if not rpc.is_available():
    pytest.skip("this torch was built without RPC", allow_module_level=True)

pytestmark = pytest.mark.ranks(2, start_method="fork")

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "TP_SOCKET_IFNAME": "lo"}
SHARDS = {}


def init_rpc(rank, store):
    # A file store and one plain transport keep a trial cheap; the race needs nothing more.
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=store.as_uri(),
        num_worker_threads=2,
        rpc_timeout=10,
        _transports=["uv"],
        _channels=["basic"],
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)


def remove_closing_barrier():
    # init_rpc has a gloo group of its own, and this is the only barrier called on it.
    done = types.SimpleNamespace(wait=lambda: None)
    dist.ProcessGroupGloo.barrier = lambda group: done


def join_and_leave(rank, store, barrier):
    if not barrier:
        remove_closing_barrier()
    init_rpc(rank, store)
    rpc.shutdown(graceful=False)


@pytest.mark.xfail(reason="the follower shuts down before it has answered the leader")
@pytest.mark.skipif(
    "group.barrier().wait()" not in inspect.getsource(rpc.backend_registry),
    reason="this torch's init_rpc has no closing barrier to take out",
)
@pytest.mark.raceprobe(trials=200, stop_after=1, explain="2m")
def test_racy(ranks, tmp_path):
    ranks.spawn(join_and_leave, args=(tmp_path / "store", False), env=LOOPBACK)


@pytest.mark.raceprobe(trials=60)
def test_fixed(ranks, tmp_path):
    ranks.spawn(join_and_leave, args=(tmp_path / "store", True), env=LOOPBACK)


def read_shard():
    return SHARDS["mine"]


def ask_peer(rank, store, set_first):
    if set_first:
        SHARDS["mine"] = rank
    init_rpc(rank, store)
    if not set_first:
        SHARDS["mine"] = rank
    peer = 1 - rank
    assert rpc.rpc_sync(f"worker{peer}", read_shard) == peer
    rpc.shutdown()


@pytest.mark.xfail(reason="the peer serves calls before it has set its globals")
@pytest.mark.raceprobe(trials=30, stop_after=1)
def test_racy_late_globals(ranks, tmp_path):
    ranks.spawn(ask_peer, args=(tmp_path / "store", False), env=LOOPBACK)


@pytest.mark.raceprobe(trials=30)
def test_fixed_late_globals(ranks, tmp_path):
    ranks.spawn(ask_peer, args=(tmp_path / "store", True), env=LOOPBACK)
