"""The `raceprobe` command."""

import argparse
import importlib.metadata
import sys
from collections.abc import Sequence

from pytest_raceprobe.cli import bisect, explain, reports, run
from pytest_raceprobe.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="raceprobe", description="Probe a script for races, and work with reports."
    )
    version = importlib.metadata.version("pytest-raceprobe")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    run.add_command(commands)
    explain.add_command(commands)
    bisect.add_command(commands)
    reports.add_commands(commands)
    args = parser.parse_args(argv)
    try:
        return int(args.handler(args))
    except UsageError as error:
        reports.show([f"raceprobe: {error}"], sys.stderr)
        return 2
