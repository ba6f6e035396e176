"""Lists what a process holds, so that the soak can tell whether it leaked."""

import contextlib
import os
import tempfile
from pathlib import Path

import psutil


def processes_in(folder):
    """Finds orphans too: a working folder is inherited, and outlives the parent."""
    return {process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == folder}


def open_files():
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
            yield os.readlink(f"/proc/self/fd/{descriptor}")


def take():
    me = psutil.Process()
    processes = {*me.children(recursive=True), *processes_in(os.getcwd())} - {me}
    # A segment that was unlinked shows only as a mapping.
    shared = os.listdir("/dev/shm") + [
        os.path.basename(mapping.path)
        for mapping in me.memory_maps(grouped=False)
        if mapping.path.startswith("/dev/shm/")
    ]
    return {
        "processes": [str(process.pid) for process in processes],
        "file descriptors": list(open_files()),
        "threads": [str(thread.id) for thread in me.threads()],
        "semaphores": [name for name in shared if name.startswith("sem.")],
        "shared memory": [name for name in shared if not name.startswith("sem.")],
        "temp files": [str(path) for path in Path(tempfile.gettempdir()).rglob("*")],
    }
