"""Passes a message through a file, since the test's own children would hold a pipe open."""

from io import BufferedWriter, FileIO

from pytest_raceprobe.system import unpatched


def post(path: str, message: bytes) -> None:
    """Replace the message, so that a reader sees either the old one or all of the new."""
    with BufferedWriter(FileIO(f"{path}.part", "w")) as file:
        file.write(message)
    unpatched.os.rename(f"{path}.part", path)


def add(path: str, message: bytes) -> None:
    """Lengthen the message, which costs far less than replacing it."""
    with FileIO(path, "a") as file:
        file.write(message)


def read(path: str) -> bytes:
    with FileIO(path) as file:
        return file.readall()
