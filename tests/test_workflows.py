"""Runs the steps of the GitHub workflows, with folders in place of the cache and the artifacts."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

yaml = pytest.importorskip("yaml")
pytest.importorskip("xdist")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the steps use GNU tools")

WORKFLOWS = Path(__file__).parent.parent / ".github" / "workflows"
MANUAL = WORKFLOWS.parent.parent / "docs" / "how-to" / "ci.md"
TESTS = """
    import itertools, os, pathlib, time

    calls = itertools.count()

    def test_flaky():
        assert next(calls) % 2

    def test_failed_in_ci():
        if ready := os.environ.get("STUCK"):
            pathlib.Path(ready).touch()
            time.sleep(60)

    def test_steady(): ...
"""
# One run of CI with a failure, and one that left no artifact.
GH = """\
    #!/bin/bash
    if [[ $2 == list ]]; then printf '7\\n8\\n'; exit; fi
    [[ $3 == 7 ]] || exit 1
    mkdir -p "$7/junit-3.11"
    echo '<testsuite><testcase classname="examples.test_it" name="test_failed_in_ci"><failure/>
    </testcase></testsuite>' > "$7/junit-3.11/junit.xml"
"""


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    elif source.exists():
        shutil.copy(source, target)


class GitHub:
    """A repository, and as much of Actions as the two workflows use."""

    def __init__(self, path):
        self.path, self.repository, self.number = path, path / "repository", 0
        self.options = "--race-trials=4 --race-jitter=off"
        self.repository.mkdir()
        self.git("init", "--initial-branch=main")
        self.commit("examples/test_it.py", TESTS, date="2020-01-01T00:00:00Z")
        (path / "gh").write_text(textwrap.dedent(GH))
        (path / "gh").chmod(0o755)

    def git(self, *arguments, **env):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        command = ["git", "-C", self.repository, *identity, *arguments]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | env)

    def commit(self, name, source, date=""):
        (self.repository / name).parent.mkdir(exist_ok=True)
        (self.repository / name).write_text(textwrap.dedent(source))
        self.git("add", ".")
        self.git("commit", "-m", name, GIT_COMMITTER_DATE=date)

    def start(self, name):
        in_manual = re.search(rf"```yaml\n# {name}\n(.*?)```", MANUAL.read_text(), re.S)
        self.text = in_manual[1] if in_manual else (WORKFLOWS / name).read_text()
        self.workflow = yaml.safe_load(self.text)
        self.number += 1
        self.artifacts = self.path / f"artifacts-{self.number}"
        self.summary = self.path / f"summary-{self.number}.md"

    def job(self, name, shard=1, shards=1, *, cancel=False):
        """The name of the step that ended the job, or None if it succeeded."""
        job = self.workflow["jobs"][name]
        self.folder = self.path / f"{self.number}-{name}-{shard}"
        self.context = {"matrix.shard": shard, "strategy.job-total": shards, "github.token": "none"}
        self.context |= {"github.run_id": self.number, "github.run_attempt": 1}
        self.context |= {"inputs.everything": ""}
        ended_by, outcome = None, "success"
        for step in job["steps"]:
            conditions = {None: not ended_by, "always()": True}
            conditions["steps.probe.outcome == 'failure'"] = not ended_by and outcome == "failure"
            if not conditions[step.get("if")] or step.get("name") == "Install":
                continue
            if "uses" in step:
                self.act(step["uses"].partition("@")[0], self.fill(step.get("with", {})))
                continue
            env = self.fill(self.workflow.get("env", {}) | job.get("env", {}) | step.get("env", {}))
            is_cancelled = cancel and step["name"] == "Probe"
            outcome = "failure" if self.shell(step["run"], env, is_cancelled) else "success"
            if is_cancelled or (outcome == "failure" and not step.get("continue-on-error")):
                ended_by = step["name"]
        return ended_by

    def fill(self, values):
        return {
            key: re.sub(r"\$\{\{ (.*?) }}", lambda found: str(self.context[found[1]]), str(value))
            for key, value in values.items()
        }

    def act(self, action, given):
        paths = given.get("path", ".").split()
        match action.removeprefix("actions/"):
            case "checkout":
                depth = [] if given.get("fetch-depth") == "0" else ["--depth=1"]
                self.git("clone", *depth, self.repository.as_uri(), self.folder)
            case "cache/save":
                copy(self.folder / paths[0], self.path / "cache" / given["key"])
            case "cache/restore":
                for saved in sorted(self.path.glob(f"cache/{given['restore-keys']}*"))[-1:]:
                    copy(saved, self.folder / paths[0])
            case "upload-artifact":
                for path in paths:  # a single folder's own name is left out
                    inside = path if len(paths) > 1 else "."
                    copy(self.folder / path, self.artifacts / given["name"] / inside)
            case "download-artifact":
                for artifact in self.artifacts.glob(given.get("name") or given["pattern"]):
                    copy(artifact, self.folder / paths[0])
            case other:
                assert other == "setup-python"

    def shell(self, script, env, is_cancelled):
        ready = self.path / "stuck"
        env |= {
            "PATH": os.pathsep.join(map(str, (self.path, Path(sys.executable).parent, os.defpath))),
            "GITHUB_RUN_ID": str(self.number),
            "GITHUB_RUN_NUMBER": str(self.number),
            "GITHUB_BASE_REF": "main",
            "GITHUB_STEP_SUMMARY": str(self.summary),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": f"-praceprobe -pxdist {self.options}",
            "RACE_WORKERS": "0",
            "RACE_FULL_DAY": "never",
            "STUCK": str(ready) if is_cancelled else "",
        }
        (file := self.path / "step.sh").write_text(script)
        with subprocess.Popen(
            ["bash", "-e", file],
            cwd=self.folder,
            env=os.environ | env,
            # A shell's background job inherits an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as shell:
            while is_cancelled and not ready.exists() and shell.poll() is None:
                time.sleep(0.02)
            if is_cancelled:
                shell.send_signal(signal.SIGINT)
            return shell.wait(180)

    def report(self, name):
        tests = json.loads((self.artifacts / "races" / name).read_text())["tests"]
        return {entry["nodeid"].rpartition("::")[2]: entry for entry in tests}


@pytest.mark.slow
def test_two_nights_and_a_pull_request(tmp_path):
    github = GitHub(tmp_path)
    github.start("nightly.yml")
    assert [github.job("plan"), github.job("shard", 1, 2), github.job("shard", 2, 2)] == [None] * 3
    assert github.job("report") == "Judge"
    first = github.report("tonight.json")
    assert [entry["trials"] for entry in first.values()] == [4, 4, 4]
    assert first["test_flaky"]["findings"][0]["history"] == "new"

    github.commit("examples/test_added.py", "def test_added(): ...")
    github.start("nightly.yml")
    assert [github.job("plan"), github.job("shard", cancel=True)] == [None, "Probe"]
    assert github.job("report") == "Judge"
    second = github.report("tonight.json")
    assert {name: entry["outcome"] for name, entry in second.items()} == {
        "test_added": "passed",
        "test_flaky": "failed",
        "test_failed_in_ci": "interrupted",
    }
    assert "--race-from=history/000001/1.xml" in (github.artifacts / "plan/choice.txt").read_text()
    assert second["test_flaky"]["findings"][0]["history"] == "known"
    assert "test_flaky" in github.summary.read_text()
    assert "test_flaky" in (github.artifacts / "races" / "races.html").read_text()
    assert len(list(tmp_path.glob("cache/race-history-2-1/*/tonight.json"))) == 2

    github.git("checkout", "-b", "topic")
    github.commit("examples/test_topic.py", "def test_topic(): assert False")
    github.start("pull-request.yml")
    assert github.job("races") == "Probe"
    [(name, entry)] = github.report("races.json").items()
    assert (name, entry["findings"][0]["history"]) == ("test_topic", "new")


def test_a_shard_that_cannot_collect_its_tests_fails_the_night(tmp_path):
    github = GitHub(tmp_path)
    github.commit("examples/test_broken.py", "import no_such_module")
    github.start("nightly.yml")
    assert github.job("plan") is None
    assert github.job("shard").startswith("Fail if pytest failed")


def test_the_workflow_for_a_cpu_team_is_short_and_explains_its_failure(tmp_path):
    github = GitHub(tmp_path)
    github.commit("examples/test_it.py", "def test_broken(): assert False")
    github.options = ""
    github.start("tests.yml")
    assert len(github.text.splitlines()) < 30
    assert github.job("tests") == "Test"
    assert "it fails every time" in github.summary.read_text()
    assert "raceprobe_target" in (github.artifacts / "junit" / "junit.xml").read_text()
