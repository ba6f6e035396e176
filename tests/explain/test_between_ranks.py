"""A missing barrier is found, and told in terms of what one rank did too early."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs eventfd")

LIBRARY = """
import pathlib, uuid
from concurrent.futures import ThreadPoolExecutor

def save(folder, rank, names, barrier):
    names[rank] = uuid.uuid4().int % 10**9
    barrier.wait()
    with ThreadPoolExecutor(1) as pool:
        pool.submit((folder / str(names[rank])).write_text, "shard").result()

def load(folder, name):
    return (folder / str(name)).read_text()
"""
TESTS = """
import hashlib, multiprocessing, os, shutil
import shards

FORK = multiprocessing.get_context("fork")

def launch(work, *args):
    "As torch does, this ends the other rank once one has failed."
    barrier = FORK.Barrier(2)
    ranks = [FORK.Process(target=work, args=(rank, barrier, *args)) for rank in range(2)]
    for process in ranks:
        process.start()
    ranks[0].join()
    ranks[1].kill()
    ranks[1].join()
    assert ranks[0].exitcode == 0

def compute():
    hashlib.pbkdf2_hmac("sha256", b"", b"", 100_000)

def publish(rank, barrier, folder, names):
    shards.save(folder, rank, names, barrier)
    if rank == 0:
        compute()
        shards.load(folder, names[1])

def test_file(tmp_path):
    launch(publish, tmp_path, FORK.RawArray("l", 2))

def fill(rank, barrier, path):
    barrier.wait()
    if rank == 1:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
        os.write(descriptor, b"shard")
    else:
        while not os.access(path, os.F_OK):
            pass
        compute()
        assert path.read_text() == "shard"

def test_half_written(tmp_path):
    launch(fill, tmp_path / "shard")

def count(rank, barrier, counter):
    barrier.wait()
    if rank == 1:
        amount = 1
        os.eventfd_write(counter, amount)
        os.getpid()
    else:
        compute()
        os.eventfd_read(counter)

def test_unseen():
    launch(count, os.eventfd(0, os.EFD_NONBLOCK))

def tidy(rank, barrier, path):
    barrier.wait()
    if rank == 0:
        path.read_text()
        assert path.exists()
    else:
        compute()
        path.unlink()
    barrier.wait()

def test_two_lines(tmp_path):
    (tmp_path / "shard").touch()
    launch(tidy, tmp_path / "shard")

def work_or_clean(rank, barrier, folder):
    (folder / "step").mkdir(exist_ok=True)
    barrier.wait()
    if rank == 0:
        if not os.path.isdir(folder / "step"):
            os.mkdir(folder / "step")
    else:
        compute()
        shutil.rmtree(folder)
    barrier.wait()

def test_folder(tmp_path):
    (tmp_path / "run").mkdir()
    launch(work_or_clean, tmp_path / "run")

def save_or_load(rank, barrier, path):
    barrier.wait()
    if rank == 1:
        path.write_text("shard")
    else:
        (helper := FORK.Process(target=compute)).start()
        helper.join()
        path.read_text()

def test_beside_an_exit(tmp_path):
    launch(save_or_load, tmp_path / "shard")
"""
OPTIONS = ("--race-trials=12", "--race-strategy=straggler", "--race-seed=1", "--race-stop-after=1")


def test_a_file_that_has_a_new_name_in_each_run_is_named_with_the_call_that_writes_it(project):
    project.write(LIBRARY, "shards.py")
    finding = project.run(TESTS, *OPTIONS, "-k", "test_file").finding
    assert finding["resource"] == "a file or folder"  # the code doesn't spell it
    assert finding["cause"] == f"rank0 reads {finding['resource']} before rank1 writes it"
    assert [(step["file"], step["via"]["text"]) for step in finding["order"]] == [
        ("shards.py", "shards.load(folder, names[1])"),
        ("shards.py", "shards.save(folder, rank, names, barrier)"),
    ]
    assert finding["fix"].startswith("rank0 has returned from save() while rank1 is still in it")


def test_a_file_that_is_open_but_unwritten_is_named(project):
    project.write(LIBRARY, "shards.py")
    pause = """Pause(actor="rank1", at='test_it::fill::os.write(descriptor, b"shard")', ms=900)"""
    source = TESTS.replace(
        "def test_half_written",
        f"@pytest.mark.raceprobe(1, pauses=[{pause}])\ndef test_half_written",
    )
    source = f"import pytest\nfrom pytest_raceprobe import Pause\n{source}"
    findings = project.run(source, "-k", "half_written").entry["findings"]
    assert findings[0]["cause"].endswith("shard while rank1 is still writing it")


def test_a_rank_that_is_killed_while_held_is_moved_to_the_line_that_matters(project):
    project.write(LIBRARY, "shards.py")
    finding = project.run(TESTS, *OPTIONS, "-k", "test_unseen").finding
    assert [(step["actor"], step["text"]) for step in finding["order"]] == [
        ("rank0", "os.eventfd_read(counter)"),
        ("rank1", "os.eventfd_write(counter, amount)"),
    ]
    assert finding["fix"] == "have rank0 wait for rank1 first, as with a barrier"


def test_one_missing_barrier_is_one_finding_at_whichever_line_it_fails(project):
    project.write(LIBRARY, "shards.py")
    options = ("--race-trials=10", "--race-strategy=reverse", "--race-seed=1")
    finding = project.run(TESTS, *options, "-k", "test_two_lines").finding
    assert "rank1 removes shard before rank0" in finding["cause"]
    assert any("the same cause also shows as" in note for note in finding["notes"])


def test_an_exit_that_only_comes_in_between_is_not_blamed(project):
    project.write(LIBRARY, "shards.py")
    finding = project.run(TESTS, *OPTIONS, "-k", "test_beside_an_exit").finding
    assert finding["cause"] == "rank0 reads shard before rank1 writes it"


def test_the_removal_of_a_folder_is_blamed_for_what_fails_inside_it(project):
    project.write(LIBRARY, "shards.py")
    options = ("--race-trials=10", "--race-strategy=reverse", "--race-seed=1", "-x")
    finding = project.run(TESTS, *options, "-k", "test_folder").finding
    assert finding["cause"] == "rank1 removes run before rank0 uses it"
