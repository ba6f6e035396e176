import pytest
from plugin_support import by_name, counts, module


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeouts_limit_is_per_trial(project, method):
    pytest.importorskip("pytest_timeout")
    source = module("""
        @pytest.mark.raceprobe(15, jitter="off")
        def test_long_in_all():
            time.sleep(0.1)

        @pytest.mark.raceprobe(4, jitter="off")
        def test_hangs_once():
            if call() == 2:
                threading.Event().wait()
    """)
    probed = project.run(source, "--timeout=1", f"--timeout-method={method}", plugins=["timeout"])
    assert by_name(probed) == {
        "test_long_in_all": ("passed", 0, 15),
        "test_hangs_once": ("failed", 1, 4),
    }
    assert probed["test_hangs_once"]["findings"][0]["kind"] == "hang"


def test_func_only_leaves_fixtures_untimed_and_an_unprobed_test_keeps_its_timer(project):
    pytest.importorskip("pytest_timeout")
    source = module("""
        @pytest.fixture
        def slow():
            if call() == 1:
                time.sleep(1.5)

        @pytest.mark.timeout(0.7, func_only=True)
        @pytest.mark.raceprobe(2, jitter="off")
        def test_hangs_in_its_second_trial(slow):
            if call() == 4:
                threading.Event().wait()

        @pytest.mark.timeout(0.1)
        def test_unprobed():
            time.sleep(60)
    """)
    probed = project.run(source, plugins=["timeout"])
    assert probed.entry["strip"] == ".F"
    probed.result.stdout.fnmatch_lines(["FAILED *test_unprobed - Failed: Timeout*"])


def test_faulthandlers_timeout_doesnt_span_the_trials(project):
    source = module("def test_it(): time.sleep(0.1)")
    probed = project.run(source, "--race-trials=12", "-o", "faulthandler_timeout=1")
    assert counts(probed.entry) == ("passed", 0, 12)
    assert "Timeout (" not in probed.out


@pytest.mark.parametrize(
    ("plugin", "options"), [("rerunfailures", ["--reruns=3"]), ("randomly", [])]
)
def test_counts_stay_exact_beside(project, plugin, options):
    pytest.importorskip(f"pytest_{plugin}")
    source = module("""
        @pytest.fixture(scope="module")
        def wide():
            assert not os.path.exists("set up")
            log("set up")
            yield
            log("torn down")

        @pytest.mark.parametrize("n", range(2))
        def test_it(n, wide, tmp_path):
            assert not list(tmp_path.iterdir())
            (tmp_path / "file").touch()
            assert call() % 5
    """)
    probed = project.run(
        source, "--race-trials=10", "--race-jitter=off", *options, plugins=[plugin]
    )
    probed.result.assert_outcomes(failed=2)
    assert list(by_name(probed).values()) == [("failed", 2, 10)] * 2
    assert (project.path / "torn down").exists()
