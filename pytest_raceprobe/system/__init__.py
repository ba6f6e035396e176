"""Looks at this process and the system, with the standard library alone."""

import sys

IS_FREE_THREADED = "t" in getattr(sys, "abiflags", "")
