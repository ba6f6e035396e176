"""Fixtures for tests that commit to a repository in the project's folder."""

import json
import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def git(project, monkeypatch):
    """Return a function that runs git, untouched by the user's settings and other plugins."""
    for name in [name for name in os.environ if name.startswith("GIT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(project.path.parent))
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "Ada")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "ada@example.invalid")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-praceprobe")

    def git(*arguments):
        return subprocess.check_output(["git", *map(str, arguments)], text=True).strip()

    return git


@pytest.fixture
def commit(project, git):
    """Return a function that writes some files and commits them, in a new repository."""
    git("init", "-q", "-b", "main")
    project.write("*.json\n__pycache__", ".gitignore")

    def commit(subject, written=()):
        for name, text in dict(written).items():
            project.write(text, name)
        git("add", "-A")
        git("commit", "-q", "--allow-empty", "-m", subject)
        return git("rev-parse", "HEAD")

    return commit


def state(git):
    """All that git knows of the checkout."""
    views = ("status --porcelain --branch", "for-each-ref", "ls-files -v", "worktree list")
    return [git(*view.split()) for view in views], sorted(Path(".git").glob("BISECT*"))


def install_editable(source, folder):
    """Write what `pip install -e` records of a package, and return the folder that has it."""
    record = folder / "site" / "lib-1.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: lib\nVersion: 1\n")
    origin = {"url": source.as_uri(), "dir_info": {"editable": True}}
    (record / "direct_url.json").write_text(json.dumps(origin))
    return record.parent
