"""A limit that native code keeps is a timer, whatever its exception is called."""

import sys

import pytest
from plugin_support import module

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernel shows the limit")

CLIENT = """
    import ctypes, struct

    def is_readable(fd, milliseconds):
        request = ctypes.create_string_buffer(struct.pack("ihh", fd, 1, 0))
        return ctypes.CDLL(None).poll(request, 1, milliseconds)

    def serve(writing):
        jitter("serving")
        os.write(writing, b".")

    @pytest.mark.raceprobe(2, pauses=[Pause(actor="main/serve", at="serving", ms=2000)])
    def test_it():
        reading, writing = os.pipe()
        (server := threading.Thread(target=serve, args=[writing])).start()
        try:
            if not is_readable(reading, 1000):
                raise ConnectionError("no reply")
        finally:
            server.join()
"""


def test_a_poll_in_a_c_client_is_timing(project):
    run = project.run(module(CLIENT))
    assert (run.result.ret, run.finding["kind"]) == (0, "timing"), run.out
    assert "poll(" in run.finding["timer"]["text"]
    assert run.finding["timer"]["seconds"] == pytest.approx(1, abs=0.02)


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    "wait",
    [
        "dist.all_reduce(torch.ones(1), group=group)",
        'dist.distributed_c10d._get_default_store().wait(["key"], limit)',
    ],
    ids=["group", "store"],
)
def test_the_limit_of_a_group_or_a_store_is_timing(project, wait):
    source = f"""
        import datetime, torch, torch.distributed as dist

        @pytest.mark.raceprobe(2, pauses=[Pause(actor="rank1", at="late", ms=3500)])
        @pytest.mark.ranks(2, backend="gloo", start_method="fork")
        def test_it(rank):
            limit = datetime.timedelta(seconds=1)
            group = dist.new_group(timeout=limit)
            dist.barrier()
            jitter("late")
            if rank:
                dist.distributed_c10d._get_default_store().set("key", "value")
            {wait}
    """
    run = project.run(module(source))
    assert (run.result.ret, run.finding["kind"]) == (0, "timing"), run.out
    assert run.finding["timer"]["text"] == wait
