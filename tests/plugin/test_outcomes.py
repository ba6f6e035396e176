import pytest
from plugin_support import by_name, counts, logged, module

TEN = ("--race-trials=10", "--race-jitter=off")


def test_skips_and_xfails_judge_the_whole(project):
    source = module("""
        @pytest.mark.skip(reason="not today")
        def test_skip_mark(): ...

        def test_skips_late():
            if call() == 4:
                pytest.skip("enough")

        def test_skips_after_failing():
            if call() == 1:
                raise ValueError
            pytest.skip("too late")

        @pytest.mark.xfail(reason="known")
        def test_xfailed():
            assert call() != 7, "the real symptom"

        @pytest.mark.xfail
        def test_xpassed(): ...

        @pytest.mark.xfail(strict=True)
        def test_strict_xfailed():
            assert call() != 7

        @pytest.mark.xfail(strict=True)
        def test_strict_xpassed(): ...

        @pytest.mark.xfail(raises=KeyError)
        def test_raises_that():
            {}[0] if call() == 3 else None

        @pytest.mark.xfail(raises=KeyError)
        def test_raises_another_too():
            n = call()
            {}[0] if n == 3 else None
            assert n != 5

        @pytest.mark.xfail(run=False)
        def test_not_run():
            os._exit(1)

        @pytest.mark.xfail(False, reason="not here")
        def test_condition_false():
            assert call() != 7

        def test_imperative():
            if call() == 3:
                pytest.xfail("gave up")

        def test_imperative_after_failing():
            assert call() > 1
            pytest.xfail("too late")

        def test_marked_while_running(request):
            request.applymarker(pytest.mark.xfail)
            assert call() != 7
    """)
    probed = project.run(source, *TEN, "-rs")
    assert by_name(probed) == {
        "test_skip_mark": ("skipped", 0, 0),
        "test_skips_late": ("skipped", 0, 3),
        "test_skips_after_failing": ("failed", 1, 1),
        "test_xfailed": ("xfailed", 1, 10),
        "test_xpassed": ("xpassed", 0, 10),
        "test_strict_xfailed": ("xfailed", 1, 10),
        "test_strict_xpassed": ("failed", 0, 10),
        "test_raises_that": ("xfailed", 1, 10),
        "test_raises_another_too": ("failed", 2, 10),
        "test_not_run": ("xfailed", 0, 0),
        "test_condition_false": ("failed", 1, 10),
        "test_imperative": ("xfailed", 0, 2),
        "test_imperative_after_failing": ("failed", 1, 1),
        "test_marked_while_running": ("xfailed", 1, 10),
    }
    probed.result.assert_outcomes(failed=5, skipped=2, xfailed=6, xpassed=1)
    probed.result.stdout.fnmatch_lines(
        ["    message the real symptom", "SKIPPED [[]1] test_it.py:*: not today"]
    )
    probed = project.run(None, *TEN, "--runxfail", "-k", "test_xfailed or strict_xpassed")
    probed.result.assert_outcomes(failed=1, passed=1)


def test_a_failure_in_setup_or_teardown_counts(project):
    source = module("""
        @pytest.fixture
        def in_setup():
            assert call() % 5

        @pytest.fixture
        def in_teardown():
            yield
            assert call() % 5

        @pytest.fixture
        def skips_in_teardown():
            yield
            pytest.skip("too late")

        @pytest.fixture(scope="module")
        def broken():
            log("setups")
            raise OSError("no server")

        @pytest.fixture(scope="module")
        def ends_badly():
            yield
            raise OSError("no goodbye")

        def test_setup(in_setup): ...
        def test_teardown(in_teardown): ...
        def test_fails_then_skips(skips_in_teardown): assert False
        def test_unknown(nonesuch): ...
        def test_broken(broken): ...
        def test_broken_again(broken): ...

        @pytest.mark.xfail
        def test_broken_as_expected(broken): ...

        def test_last(ends_badly): ...
    """)
    probed = project.run(source, *TEN)
    assert by_name(probed) == {
        "test_setup": ("failed", 2, 10),
        "test_teardown": ("failed", 2, 10),
        "test_fails_then_skips": ("failed", 1, 1),
        "test_unknown": ("failed", 0, 0),
        "test_broken": ("failed", 0, 0),
        "test_broken_again": ("failed", 0, 0),
        "test_broken_as_expected": ("xfailed", 0, 0),
        "test_last": ("failed", 0, 10),
    }
    probed.result.assert_outcomes(failed=3, errors=4, xfailed=1, passed=1)
    assert len(logged(project, "setups")) == 1
    for text in ("fixture 'nonesuch' not found", "no server", "no goodbye", "in teardown:"):
        assert text in probed.out


@pytest.mark.parametrize("isolate", [(), ("--race-isolate",)], ids=["plain", "isolated"])
def test_exit_with_status_0_turns_no_failure_green(project, isolate):
    source = module("""
        def test_exits():
            if not os.path.exists("failed"):
                log("failed")
                raise ValueError
            pytest.exit("bye", returncode=0)

        def test_never(): ...
    """)
    probed = project.run(source, *TEN, *isolate)
    assert probed.result.ret == 1
    assert counts(probed.entry) == ("failed", 1, 1)
    assert probed.entry["stopped_by"] == "interrupt"


def test_x_stops_at_the_first_failure_and_lf_picks_it_up(project):
    source = module("""
        @pytest.fixture(scope="module", autouse=True)
        def ends_badly():
            yield
            raise OSError("no goodbye")

        def test_before(): ...

        @pytest.mark.raceprobe(stop_after=2)
        def test_flaky():
            assert call() % 3

        def test_after(): ...
    """)
    probed = project.run(source, *TEN, "-x")
    assert by_name(probed) == {"test_before": ("passed", 0, 10), "test_flaky": ("failed", 1, 3)}
    probed.result.assert_outcomes(passed=1, failed=1, errors=1)
    assert by_name(project.run(None, *TEN, "--lf")) == {"test_flaky": ("failed", 2, 6)}


@pytest.mark.parametrize(("answer", "status"), [("continue", 1), ("quit", 2)])
def test_pdb_opens_once_in_the_failing_trial(project, answer, status):
    project.write(module("def test_it():\n    n = call()\n    assert n < 3"))
    command = project.command("--race-trials=10", "--race-explain=1", "--pdb")
    result = project.pytester.run(*command, stdin=f"p f'n is {{n}}'\n{answer}\n".encode())
    assert result.stdout.str().count("entering PDB") == 1
    assert "n is 3" in result.stdout.str()
    assert result.ret == status
    assert counts(project.read_report()["tests"][0]) == ("failed", 1, 3)


def test_a_warning_shows_once_and_follows_the_filters(project):
    source = module("""
        import warnings

        def test_warns():
            warnings.warn("careful")

        @pytest.mark.filterwarnings("error")
        def test_errors():
            if call() == 1:
                warnings.warn("careful")

        @pytest.mark.filterwarnings("error")
        def test_has_none_from_us(): ...
    """)
    probed = project.run(source, "--race-trials=10", "--race-explain=0", "--race-max-pause=1ms")
    probed.result.assert_outcomes(passed=2, failed=1, warnings=1)
    assert counts(probed["test_errors"]) == ("failed", 1, 10)


def test_a_finding_keeps_a_traceback_and_its_own_trials_output_under_tb_no(project):
    source = module("""
        def test_it():
            n = call()
            print(f"trial {n};")
            assert n != 4
    """)
    probed = project.run(source, *TEN, "--tb=no")
    assert "assert n != 4" in probed.finding["traceback"]
    assert probed.finding["output"].count("trial") == 1
    assert "trial 4;" in probed.finding["output"]


def test_a_clash_of_two_threads_in_the_parser_loses_no_trial(project):
    source = module("""
        import ast

        def test_it(monkeypatch):
            def clash(*args, **kwargs):
                monkeypatch.undo()
                raise SystemError("AST constructor recursion depth mismatch")

            monkeypatch.setattr(ast, "parse", clash)
            raise ValueError
    """)
    entry = project.run(source, *TEN).entry
    assert (counts(entry), entry["error"]) == (("failed", 10, 10), None)
