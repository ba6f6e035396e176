"""Our own `os`, `time` and `_thread`, which no mock, pyfakefs or gevent reaches.

Binding a function at import isn't enough: gevent may have patched it by then, and pyfakefs replaces
such names in every module. Write `os.stat(path)` with this `os`, and keep no `stat` in a global.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import _thread as thread
    import os
    import time
else:
    import os as _os
    import sys
    from _imp import create_builtin, exec_builtin

    _Namespace = type(sys.implementation)

    def _built_in_anew(name):
        module = create_builtin(__import__(name).__spec__)
        exec_builtin(module)
        return module

    _calls = {
        name: value
        for name, value in vars(_built_in_anew("posix")).items()
        if type(value) is type(len)
    }
    os = _Namespace(**vars(_os) | _calls | {"path": _Namespace(**vars(_os.path))})
    time, thread = _built_in_anew("time"), _built_in_anew("_thread")

__all__ = ["os", "thread", "time"]
