import time

from plugin_support import by_name, counts, logged, module

TENTH = module("""
    @pytest.mark.raceprobe
    def test_tenth():
        assert call() % 10, "every tenth"
""")


def test_every_tenth_call_fails_30_of_300_as_one_result(project):
    probed = project.run(TENTH, "--race-jitter=off", "--race-seed=7")
    probed.result.assert_outcomes(failed=1)
    entry = probed.entry
    assert counts(entry) == ("failed", 30, 300)
    assert (entry["first_failure"], entry["stopped_by"], entry["missing"]) == (10, "trials", 0)
    assert (entry["natural"]["trials"], entry["provoked"]["trials"]) == (300, 0)
    assert probed.finding["count"] == 30
    assert probed.out.count("def test_tenth") == 1
    probed.result.stdout.fnmatch_lines(
        [
            "test_it.py::test_tenth: 30 of 300 trials failed",
            "  natural   30/300  10%  (95% interval 6.8% to 14%)",
            "    message every tenth",
            "seed 7 *",
            "FAILED test_it.py::test_tenth - 30 of 300 trials failed: AssertionError in main *",
        ]
    )


def test_the_limits_on_a_tests_trials(project):
    source = module("""
        def off(*args, **kwargs):
            return pytest.mark.raceprobe(*args, jitter="off", **kwargs)

        @off(stop_after=3)
        def test_stop_after():
            assert call() % 10

        @off(duration="300ms")
        def test_duration_alone():
            time.sleep(0.01)

        @off(5, duration="1h")
        def test_trials_first(): ...

        @off(1000, duration=0.05)
        def test_duration_first():
            time.sleep(0.02)

        @pytest.mark.raceprobe(100, max_rate="10%", stop_after=1)
        def test_within_max_rate():
            assert call() % 10

        @pytest.mark.raceprobe(100, max_rate=0.02)
        def test_above_max_rate():
            assert call() % 10
    """)
    probed = project.run(source)
    probed.result.assert_outcomes(passed=4, failed=2)
    assert by_name(probed, lambda entry: (entry["stopped_by"], entry["requested"])) == {
        "test_stop_after": ("failures", 300),
        "test_duration_alone": ("time", None),
        "test_trials_first": ("trials", 5),
        "test_duration_first": ("time", 1000),
        "test_within_max_rate": ("trials", 100),
        "test_above_max_rate": ("trials", 100),
    }
    assert counts(probed["test_stop_after"]) == ("failed", 3, 30)
    assert counts(probed["test_within_max_rate"]) == ("passed", 10, 100)
    assert counts(probed["test_above_max_rate"]) == ("failed", 10, 100)
    assert probed["test_above_max_rate"]["settings"]["jitter"] == "off"


def test_the_budget_probes_every_test_and_is_shared_among_them(project):
    source = module("""
        @pytest.mark.parametrize("n", range(4))
        def test_unmarked(n):
            time.sleep(0.005)
    """)
    began = time.monotonic()
    probed = project.run(source, "--race-budget=1s", "--race-jitter=off")
    assert time.monotonic() - began >= 1
    probed.result.assert_outcomes(passed=4)
    assert set(by_name(probed, lambda entry: entry["stopped_by"]).values()) == {"time"}
    assert sum(entry["trials"] for entry in probed.report["tests"]) <= 1 / 0.005 + 4


def test_an_error_outside_the_test_fails_it_alone_and_keeps_its_counts(project):
    project.write(
        """
        from pytest_raceprobe.engine.allocate import Allocation

        def choose(self, index, *args, choose=Allocation.choose, **kwargs):
            return choose(self, index, *args, **kwargs) if index < 7 else {}["oops"]

        Allocation.choose = choose
        """,
        "conftest.py",
    )
    source = module("""
        @pytest.mark.xfail
        @pytest.mark.raceprobe(10, jitter="off")
        def test_long():
            assert call() != 2

        @pytest.mark.raceprobe(5, jitter="off")
        def test_short(): ...
    """)
    probed = project.run(source)
    assert probed.result.ret == 1
    assert by_name(probed) == {"test_long": ("failed", 1, 7), "test_short": ("passed", 0, 5)}
    assert "KeyError: 'oops'" in probed.out
    assert "INTERNALERROR" not in probed.out


def test_fixtures_are_fresh_in_each_trial_and_wider_ones_set_up_once(project):
    source = module("""
        pytestmark = pytest.mark.raceprobe(3, jitter="off")

        def traced(scope):
            @pytest.fixture(scope=scope, name=scope)
            def fixture():
                log("events", f"+{scope}")
                yield []
                log("events", f"-{scope}")
            return fixture

        a, b, c, d = map(traced, ["session", "module", "class", "function"])

        @pytest.mark.usefixtures("session", "module", "class")
        class TestIt:
            def test_method(self, function, request, tmp_path):
                assert not function and not vars(self) and not list(tmp_path.iterdir())
                assert not request.node.user_properties
                assert not request.node.get_closest_marker("filterwarnings")
                function.append(1)
                self.seen = (tmp_path / "file").touch()
                request.node.user_properties.append(("a", 1))
                request.node.add_marker(pytest.mark.filterwarnings("ignore"))
    """)
    project.write("def test_next(): open('events', 'a').write('next\\n')", "test_later.py")
    project.run(source).result.assert_outcomes(passed=2)
    assert logged(project, "events") == [
        *("+session", "+module", "+class"),
        *("+function", "-function") * 3,
        *("-class", "-module", "next", "-session"),
    ]


def test_only_a_few_failed_trials_keep_their_folders_and_the_first_and_last_in_place(project):
    source = module("""
        pytestmark = pytest.mark.raceprobe(20, jitter="off", isolate=True)

        def test_passes(tmp_path):
            (tmp_path / "file").touch()

        def test_fails(tmp_path):
            assert call() % 2

        @pytest.mark.raceprobe(8, isolate=False)
        def test_stays(tmp_path):
            os.chdir(tmp_path)

        def test_has_a_working_directory():
            assert os.getcwd()
    """)
    project.run(source).result.assert_outcomes(passed=3, failed=1)
    folders = [one.name for one in (project.path / "basetemp").iterdir() if not one.is_symlink()]
    assert sorted(name[:10] for name in folders) == ["test_fails"] * 5 + ["test_stays"] * 2
