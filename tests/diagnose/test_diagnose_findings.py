"""One bug is one finding and two are two, in ranks, in the test's own children and in threads."""

import pytest

PRELUDE = """
    import collections, ctypes, multiprocessing, os, resource, signal, sys, threading, time
    import pytest
    from pytest_raceprobe.execution import native_frames

    native_frames._PROGRAM = "no-py-spy"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pytestmark = pytest.mark.raceprobe(4, jitter="off")
    fork = multiprocessing.get_context("fork")
    calls = collections.Counter()

    @pytest.fixture
    def trial(request):
        calls[request.node.name] += 1
        return calls[request.node.name]

    def in_children(work, *args):
        children = [fork.Process(target=work, args=(rank, *args)) for rank in (0, 1)]
        [child.start() for child in children]
        [child.join() for child in children]
        assert [child.exitcode for child in children] == [0, 0]
"""


def findings(entry):
    """Without line numbers."""
    return sorted(
        (one["kind"], one["count"], one["summary"].partition(" at ")[0])
        for one in entry["findings"]
    )


def test_failures_are_grouped_by_cause(project):
    source = """
    def in_threads(work, *args):
        threads = [threading.Thread(target=work, args=(rank, *args)) for rank in (0, 1)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]

    def in_pool(work, *args):
        with fork.Pool(1) as pool:
            pool.starmap(work, [(rank, *args) for rank in (0, 1)])

    @pytest.fixture(params=["ranks", "children", "threads", "pool"])
    def launch(request, ranks):
        return {"ranks": lambda work, *args: ranks.spawn(work, args), "pool": in_pool,
                "children": in_children, "threads": in_threads}[request.param]

    def one_bug(rank, trial, folder):
        if rank == trial % 2:
            open(folder / f"{os.getpid()}-{time.time()}")

    def two_bugs(rank, trial):
        if rank == trial // 2 % 2 and trial % 2:
            raise ValueError("the same words")
        if rank == trial // 2 % 2:
            raise ValueError("the same words")

    @pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
    @pytest.mark.ranks(2, start_method="fork")
    class TestGrouping:
        def test_one(self, launch, trial, tmp_path):
            launch(one_bug, trial, tmp_path)

        def test_two(self, launch, trial):
            launch(two_bugs, trial)
    """
    run = project.run(PRELUDE + source)
    actors = {"ranks": "rank1", "children": "rank1", "threads": "main/", "pool": "main"}
    for launcher, actor in actors.items():
        [one] = run[f"test_one[{launcher}]"]["findings"]
        assert one["count"] == 4
        assert one["summary"].startswith(f"FileNotFoundError in {actor}")
        assert "No such file" in one["traceback"]
        assert [two["count"] for two in run[f"test_two[{launcher}]"]["findings"]] == [2, 2]


@pytest.mark.slow
def test_crashes_and_early_exits_are_named(project):
    source = """
    def segfault(rank, trial):
        if rank == trial % 2:
            ctypes.string_at(0)

    def test_segfault(ranks, trial):
        ranks.spawn(segfault, (trial,))

    def test_childs_segfault(trial):
        in_children(segfault, trial)

    def test_script(ranks):
        ranks.python("import atexit, os; atexit.register(lambda: os.abort())", world_size=1)

    def leave(rank, how, barrier):
        if rank:
            eval(how)(0)
        barrier.wait()

    @pytest.mark.raceprobe(1, jitter="off", timeout=1)
    @pytest.mark.parametrize("how", ["sys.exit", "os._exit"])
    class TestLeaving:
        def test_rank(self, ranks, how):
            ranks.spawn(leave, (how, ranks.context.Barrier(2)))

        def test_child(self, how):
            in_children(leave, how, fork.Barrier(2))

    @pytest.mark.raceprobe(2, jitter="off", timeout=1)
    def test_hang_beside_a_usual_exit(trial):
        in_children(lambda rank: sys.exit(0))
        time.sleep(600 * (trial - 1))

    @pytest.mark.raceprobe(1, jitter="off", timeout=1)
    def test_hang_after_a_kill():
        started = fork.Event()
        child = fork.Process(target=lambda: (started.set(), time.sleep(600)))
        child.start()
        started.wait()
        child.kill()
        time.sleep(600)

    @pytest.mark.raceprobe(2, jitter="off", timeout=1)
    def test_hang_whose_ending_raises():
        ours, theirs = fork.Pipe()
        fork.Process(target=time.sleep, args=(600,)).start()
        theirs.close()
        reader = threading.Thread(target=ours.recv)
        reader.start()
        reader.join()
    """
    run = project.run(PRELUDE + source)
    assert findings(run["test_segfault"]) == [("crash", 4, "rank1 died of SIGSEGV")]
    assert run["test_segfault"]["findings"][0]["summary"].endswith(" at test_it.py:24")
    assert findings(run["test_childs_segfault"]) == [("crash", 4, "rank1 died of SIGSEGV")]
    assert findings(run["test_script"]) == [("crash", 4, "rank0 died of SIGABRT")]
    for name, actor in (("test_rank", "rank1"), ("test_child", "rank1")):
        for how in ("sys.exit", "os._exit"):
            expected = [("crash", 1, f"{actor} left early through {how}(0)")]
            assert findings(run[f"{name}[{how}]"]) == expected
    assert "main/lambda had gone" in run["test_hang_after_a_kill"]["findings"][0]["notes"][0]
    assert findings(run["test_hang_beside_a_usual_exit"]) == [("hang", 1, "hang in main")]
    assert [one[:2] for one in findings(run["test_hang_whose_ending_raises"])] == [("hang", 2)]


def test_mixed_contexts_are_explained(project):
    source = """
    pytestmark = pytest.mark.raceprobe(1, jitter="off")

    def use(rank, shared):
        shared.wait(5) if hasattr(shared, "wait") else shared.get_lock().acquire()

    @pytest.mark.ranks(2, start_method=["spawn", "forkserver"])
    def test_barrier(ranks):
        ranks.spawn(use, (fork.Barrier(2),))

    def test_value():
        child = multiprocessing.get_context("spawn").Process(target=use, args=(0, fork.Value("i")))
        child.start()
        child.join()
        assert child.exitcode == 0
    """
    run = project.run(PRELUDE + source)
    for name, owner, starter in (
        ("test_barrier[spawn]", "Barrier", "spawn"),
        ("test_barrier[forkserver]", "Barrier", "forkserver"),
        ("test_value", "Value", "spawn"),
    ):
        [finding] = run[name]["findings"]
        assert f"a {owner} made in the fork context" in finding["notes"][0]
        assert f'get_context("{starter}").{owner}(' in finding["notes"][0]


def test_an_echo_of_the_tests_own_clean_up_is_no_second_finding(project):
    source = """
    def wait_for_peer(pipe, holding):
        pipe[1].close()
        holding.set()
        pipe[0].recv()

    def test_it(trial):
        pipe, holding = fork.Pipe(), fork.Event()
        peer = fork.Process(target=time.sleep, args=(600,))
        waiter = fork.Process(target=wait_for_peer, args=(pipe, holding))
        peer.start(), waiter.start()
        pipe[1].close()
        holding.wait()
        if trial % 2:  # the waiter sees its peer go before its own turn comes
            peer.kill()
            multiprocessing.connection.wait([waiter.sentinel])
        waiter.kill(), waiter.join(), peer.kill(), peer.join()
        raise TimeoutError("they never finished")
    """
    assert findings(project.run(PRELUDE + source).entry) == [("error", 4, "TimeoutError in main")]
