"""No report has data of the test's that plain pytest wouldn't print."""

import base64
import re
import zlib

import pytest
from plugin_support import module

from pytest_raceprobe.agent.accesses.resources import Use
from pytest_raceprobe.agent.adapters.processes.commands import program_name
from pytest_raceprobe.agent.adapters.torch import accesses
from pytest_raceprobe.search.labels import shown_label
from pytest_raceprobe.system import redaction

SECRET = "sk_51f0c2a7d9e4"
REPORTS = ("--race-html=r.html", "--race-markdown=r.md", "--race-debug=r.log", "--junitxml=r.xml")


@pytest.fixture
def probe(project, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)

    def run(source, *options):
        prelude = '\n    SECRET = os.environ["API_KEY"]\n'
        probed = project.run(module(prelude + source), *REPORTS, "--race-seed=1", *options)
        files = [project.report_path, *project.path.glob("r.*")]
        text = probed.out + "".join(path.read_text() for path in files)
        for token in set(re.findall(r"rp1\.([\w-]{40,})", project.report_path.read_text())):
            text += zlib.decompress(base64.urlsafe_b64decode(token + "==")).decode()
        assert SECRET[3:] not in text
        return probed

    return run


@pytest.mark.parametrize(
    ("place", "shown"),
    [
        ('CLIENTS[SECRET]["retries"]', "test_it.CLIENTS[…]['retries']"),
        ("vars(registry)[SECRET]", "test_it.registry.…"),
    ],
    ids=["key", "attribute"],
)
def test_a_leftover_is_named_by_its_container_and_its_line(probe, place, shown):
    source = f"""
    import types

    CLIENTS, registry = {{SECRET: {{"retries": 3}}}}, types.SimpleNamespace(**{{SECRET: 3}})

    def test_changes():
        {place} = 0

    @pytest.mark.raceprobe(2)
    def test_reads():
        retries = {place}
        assert retries == 3
    """
    finding = probe(source).finding
    assert finding["cause"] == f"test_it.py::test_changes leaves {shown} changed"
    assert [step["text"] for step in finding["order"]] == [f"{place} = 0"]


def test_a_contested_file_keeps_only_what_the_code_spells_of_its_name(probe):
    source = """
    def save(path):
        path.write_text("saved")

    def test_it(tmp_path):
        path = tmp_path / f"{SECRET}.json"
        thread = threading.Thread(target=save, args=(path,))
        thread.start()
        time.sleep(0.05)
        is_there = path.exists()
        thread.join()
        assert is_there
    """
    finding = probe(source, "--race-trials=30", "--race-stop-after=1", "--tb=short").finding
    assert finding["resource"] == "….json"


def test_a_hang_shows_no_secret_of_a_childs_program_or_a_threads_name(probe):
    source = """
    import subprocess, sys

    def idle(): threading.Event().wait()
    threading.Thread(target=idle, name=f"client-{SECRET}", daemon=True).start()

    @pytest.mark.raceprobe(2, timeout=1, explain=0, stop_after=1)
    def test_it():
        program = f"import time; key = {SECRET!r}; time.sleep(600)"
        subprocess.Popen([sys.executable, "-c", program]).wait()
    """
    assert "key = '…'; time.sleep(600)" in probe(source).out


def test_output_that_show_capture_hides_is_in_no_report(probe):
    source = """
    import logging

    @pytest.mark.raceprobe(2, explain=0)
    def test_it():
        logging.warning(SECRET)
        print("harmless")
        assert False
    """
    assert "harmless" in probe(source, "--show-capture=stdout").finding["output"]


def test_names_are_shown_as_far_as_the_code_spells_them():
    made_up = "".join(reversed("7f3a9c1e5b"))
    names = ("shards/rank3.pt", f"shards/{made_up}.pt", f"{SECRET}.pt")
    assert [redaction.name(one) for one in names] == ["shards/rank3.pt", "shards/….pt", "….pt"]
    keys = [next(accesses._store(Use(None, id, "store", "set", one))) for one in ("ready", made_up)]
    assert list(map(shown_label, keys)) == ["store key 'ready'", "store key '…'"]
    assert program_name([f"API_KEY={made_up}", "python", "-m", "server"]) == "server"
