"""Made-up reports for the tests."""

import dataclasses
import random
from dataclasses import replace
from pathlib import Path

import hypothesis

from pytest_raceprobe.report.model import (
    BlamedPause,
    Collective,
    Condition,
    Counts,
    Entry,
    Finding,
    Frame,
    Pairs,
    Recheck,
    Replay,
    Report,
    Shard,
    Sites,
    Span,
    Stack,
    Step,
    Via,
    Xfail,
)
from pytest_raceprobe.report.verdict import judge

# Files as format 1 wrote them. Every later release must open them, so never edit or rewrite them.
FROZEN = Path(__file__).parent / "frozen"

seeded = hypothesis.settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)

HOSTILE = (
    "</script></pre></details><img src=x onerror='window.injected=1'>"
    '"><script>window.injected=1</script> {{ 7*7 }} &amp; | `x` \\| [a](b)\n```\n# title'
    " \x00\x07\x1b[31m\x1b]0;t\x07\r\u202e\udc80"
)

MISSING_FILE = Finding(
    id="missing-file",
    kind="error",
    count=42,
    natural=1,
    summary="FileNotFoundError in rank1 at test_ckpt.py:7",
    message="[Errno 2] No such file or directory: 'weights.pt'",
    traceback=(
        "Traceback (most recent call last):\n"
        '  File "test_ckpt.py", line 7, in save_then_load\n'
        "    torch.load(path)\n"
        "FileNotFoundError: [Errno 2] No such file or directory: 'weights.pt'\n"
    ),
    output="[rank1] loading\n",
    timeline=(
        Span("main", "run", 0, 118),
        Span("rank0", "run", 9, 112),
        Span("rank0", "pause", 52, 92, "test_ckpt.py:5"),
        Span("rank1", "run", 11, 74),
    ),
    pauses=(
        BlamedPause(
            actor="rank0",
            at="test_ckpt::save_then_load::torch.save(torch.ones(3), path)",
            ms=40,
            file="test_ckpt.py",
            line=5,
            text="torch.save(torch.ones(3), path)",
        ),
    ),
    shortest_ms=40,
    replay=Replay(
        token="TOKEN",
        trials=20,
        failures=20,
        control=Counts(20, 0),
        command="pytest 'test_ckpt.py::test_checkpoint[forkserver]' --race-replay=TOKEN",
        pinned='pauses=[Pause(actor="rank0", at="save", ms=40)]',
    ),
)

READS_EARLY = Finding(
    id="reads-early",
    kind="error",
    count=14,
    summary="FileNotFoundError in rank1 at test_ckpt.py:21",
    message="[Errno 2] No such file or directory: 'weights.pt'",
    cause="rank1 reads weights.pt before rank0 writes it",
    resource="weights.pt",
    order=(
        Step(
            "rank1",
            "torch/serialization.py",
            740,
            "__init__",
            "open(name, mode)",
            Via("test_ckpt.py", 21, "state = torch.load(path)"),
        ),
        Step("rank0", "test_ckpt.py", 18, "save", "torch.save(model.state_dict(), path)"),
    ),
    explanation="nothing orders these two lines",
    replay=Replay("TOKEN", 20, 20, Counts(20, 0), "pytest t --race-replay=TOKEN", "pauses=[...]"),
    schedule="KEPT",
    history="new",
)
READS_EARLY = replace(READS_EARLY, passing_order=READS_EARLY.order[::-1])

SET_ORDER = Finding(
    id="set-order",
    kind="error",
    count=5,
    summary="AssertionError in rank0 at test_keys.py:9",
    conditions=(Condition("hash_seed", {"rank0": 1, "rank1": 2}), Condition("earlier_trial")),
    explanation="time ran out",
    schedule="KEPT",
    history="known",
)

CROSSED = Finding(
    id="crossed",
    kind="hang",
    count=9,
    summary="hang in rank0, rank1 at test_save.py:21",
    message="no result after 4 s",
    notes=("collective 2 crossed: rank0 issued barrier, rank1 issued gather",),
    stacks=(
        Stack(
            actors=("rank0", "rank1"),
            frames=(Frame("test_save.py", 21, "train", "dist.barrier()"),),
            native=("pthread_cond_wait (libc.so.6)",),
        ),
    ),
    collectives=(
        Collective(0, "default", 1, "all_reduce", "[3]", "rank0"),
        Collective(0, "default", 2, "barrier", "", "rank0", finished=False),
        Collective(1, "default", 1, "all_reduce", "[3]", "rank1"),
        Collective(1, "default", 2, "gather", "[1]", "rank1/save", finished=False),
    ),
    explanation="no plan fails reliably",
)


def counts(text):
    failures, trials = map(int, text.split("/"))
    return Counts(trials, failures)


def entry(natural="0/0", provoked="0/0", nodeid="test_a.py::test_a", **fields):
    """A judged entry, from counts written as failures/trials."""
    fields.setdefault("settings", {"jitter": "off" if provoked == "0/0" else "auto"})
    return judge(Entry(nodeid, natural=counts(natural), provoked=counts(provoked), **fields))


def finding(id="bug", count=1, kind="error", **fields):
    return Finding(id=id, kind=kind, count=count, summary=f"summary of {id}", **fields)


def report(*tests, day=1, seed=7, shard=None, **fields):
    started = f"2026-01-{day:02}T02:00:00Z"
    return Report(seed, started, shard and Shard(*shard), tests=tests, **fields)


def with_ranks(start_method="forkserver", backend="gloo", world_size=2, jitter="auto"):
    return {
        "jitter": jitter,
        "max_pause": 1.0,
        "timing": "warn",
        "world_size": world_size,
        "start_method": start_method,
        "backend": backend,
    }


def ran(nodeid, natural, provoked, **fields):
    """An entry with a strip and times that agree with its counts."""
    made = entry(natural, provoked, nodeid, **fields)
    strip = [
        *("F" * made.natural.failures).ljust(made.natural.trials, "."),
        *("f" * made.provoked.failures).ljust(made.provoked.trials, ","),
    ]
    random.Random(0).shuffle(strip)
    return replace(
        made,
        requested=made.trials + made.missing,
        strip="".join(strip),
        first_failure="".join(strip).lower().find("f") + 1 or None,
        seconds=made.trials * 0.07,
        times={23: made.trials // 6, 24: made.trials // 2, 25: made.trials // 4, 31: 3},
    )


def rich_report(day=1):
    """Every field of the model is set somewhere in this."""
    stall = BlamedPause("rank1", "step", 250, visit=2, until="done", on="cuda")
    return report(
        ran(
            "test_ckpt.py::test_checkpoint[forkserver]",
            "1/60",
            "41/240",
            settings=with_ranks(),
            findings=(MISSING_FILE,),
            sites=Sites(340, 212),
            planned=300,
        ),
        ran(
            "test_save.py::test_async_save[spawn]",
            "0/20",
            "9/80",
            settings=with_ranks("spawn", world_size=4),
            findings=(replace(CROSSED, expected=True),),
            xfail=Xfail("known deadlock", strict=True),
            rechecks=(Recheck("hang at test_save.py:21", "OLD", 20, 18),),
        ),
        ran(
            "test_ckpt.py::test_checkpoint[fork]",
            "0/60",
            "0/240",
            settings=with_ranks("fork"),
            findings=(finding("slow", 3, "timing", pauses=(stall,), shortest_ms=120),),
            notes=("a pool older than the trial wasn't reached",),
            tolerated=("noisy-thread",),
        ),
        ran("test_queue.py::test_drain", "0/150", "0/0", missing=150, lost=True),
        entry(
            nodeid="test_gpu.py::test_nccl", settings=with_ranks(backend="nccl"), skipped="no GPU"
        ),
        entry(nodeid="test_old.py::test_gone", gave_up="later", error="wedged", unreached=("x",)),
        day=day,
        environment={"python": "3.11.9", "torch": None, "commit": "0123abcd" * 5, "gpus": []},
    )


def hostile_report(plain=None):
    """`plain`, or else `rich_report`, with HOSTILE in every field of free text."""

    def poison(value, name=""):
        if dataclasses.is_dataclass(value):
            return replace(value, **{key: poison(item, key) for key, item in vars(value).items()})
        if isinstance(value, tuple):
            return tuple(map(poison, value))
        if name in ("settings", "environment"):
            return {**{key: poison(item) for key, item in value.items()}, HOSTILE: HOSTILE}
        if isinstance(value, str) and name not in (
            "outcome",
            "kind",
            "stopped_by",
            "started",
            "history",
            "verdict",
        ):
            return value + HOSTILE
        return value

    return poison(plain or rich_report())


def nights():
    """Eight runs whose last has every state that a report can hold."""
    runs = []
    for day in range(1, 9):
        found = {"findings": (READS_EARLY,)} if day >= 4 else {}
        old = {"findings": (MISSING_FILE,)} if day in (2, 3) else {}
        old |= {"gone": (MISSING_FILE.summary,)} if day == 4 else {}
        tests = [
            ran("test_ckpt.py::test_resume", "0/60", "14/240" if found else "0/240", **found),
            ran("test_ckpt.py::test_mended", "0/60", "42/240" if day in (2, 3) else "0/240", **old),
        ]
        environment = {"commit": str(day) * 40}
        runs.append(report(*tests, day=day, environment=environment))
    always = finding("always", 30, natural=6, message="assert 'done' in 'start\\nstep 1\\n'")
    more = (
        ran("test_cfg.py::test_agree", "6/6", "24/24", findings=(always,)),
        ran("test_keys.py::test_order", "0/6", "5/24", findings=(SET_ORDER,)),
        ran("test_fix.py::test_not_yet", "0/5", "0/0", rechecks=(Recheck("a hang", "T", 20, 9),)),
        ran("test_thin.py::test_idle", "0/1", "0/0", settings={"jitter": "auto"}),
        ran("test_pool.py::test_old", "0/6", "0/24", unprobed=("main/pool_0",)),
        ran("test_ok.py::test_gone", "0/6", "0/24", gone=("KeyError",), pairs=Pairs(9, 6, 3)),
    )
    last = replace(runs[-1], tests=(*runs[-1].tests, *more, *rich_report().tests))
    return [*runs[:-1], last]
