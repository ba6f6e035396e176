"""A fixture for tests that commit to a repository in the project's folder."""

import os
import subprocess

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
