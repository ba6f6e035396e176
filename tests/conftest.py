import json
import os
import sys
import textwrap
from dataclasses import dataclass

import pytest

# Installed beside us, but loaded only by the tests that are about them.
OTHER_PLUGINS = ("anyio", "asyncio", "fakefs", "pytest_cov", "hypothesispytest", "xdist", "timeout")
OTHER_PLUGINS += ("platformdirs", "time_machine")
FOREIGN_PLUGINS = ("randomly", "repeat", "rerunfailures", "flakefinder")


@dataclass
class Probed:
    """A finished pytest run and its JSON report."""

    result: pytest.RunResult
    report: dict | None

    @property
    def out(self):
        return f"{self.result.stdout.str()}\n{self.result.stderr.str()}"

    @property
    def entry(self):
        [entry] = self.report["tests"]
        return entry

    @property
    def finding(self):
        [finding] = self.entry["findings"]
        return finding

    def __getitem__(self, name):
        [entry] = [one for one in self.report["tests"] if one["nodeid"].endswith(f"::{name}")]
        return entry


class Project:
    """A user's folder of tests, run by a real pytest process."""

    def __init__(self, pytester):
        self.path = pytester.path
        self.pytester = pytester
        self.report_path = self.path / "report.json"
        pytester.makeini("[pytest]")

    def write(self, source, name="test_it.py"):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
        return path

    def command(self, *args, plugins=()):
        blocked = [name for name in (*OTHER_PLUGINS, *FOREIGN_PLUGINS) if name not in plugins]
        return [
            *(sys.executable, "-m", "pytest"),
            *(f"-pno:{name}" for name in blocked),
            *(f"--basetemp={self.path / 'basetemp'}", f"--race-json={self.report_path}"),
            *(["-oasyncio_default_fixture_loop_scope=function"] if "asyncio" in plugins else []),
            *map(str, args),
        ]

    def read_report(self):
        return json.loads(self.report_path.read_text()) if self.report_path.exists() else None

    def run(self, source=None, *args, plugins=(), timeout=180):
        if source is not None:
            self.write(source)
        self.report_path.unlink(missing_ok=True)
        result = self.pytester.run(*self.command(*args, plugins=plugins), timeout=timeout)
        return Probed(result, self.read_report())


@pytest.fixture(autouse=True, scope="session")
def no_hash_seed():
    """One in the caller's environment would keep the plugin from choosing its own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONHASHSEED", raising=False)
        yield


@pytest.fixture
def project(pytester, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    for name in [name for name in os.environ if name.startswith("COV_CORE_")]:
        monkeypatch.delenv(name)
    return Project(pytester)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("torch"):
        pytest.importorskip("torch", *marker.args)
    if (marker := item.get_closest_marker("gil")) and "t" in sys.abiflags:
        pytest.skip(f"without the GIL, {marker.args[0]}")
    if item.get_closest_marker("flight_recorder"):
        native = pytest.importorskip("torch")._C._distributed_c10d
        if not hasattr(native, "_dump_fr_trace_json"):
            pytest.skip("this torch keeps no record of gloo's collectives")
    if item.get_closest_marker("cuda_build") and not pytest.importorskip("torch").version.cuda:
        pytest.skip("needs a CUDA build of torch")
