"""Score the plugin on distributed tests with one barrier or wait deleted. See wild/README.md.

Exits 1 unless 8 mutants in 10 get a whole answer under every seed.
"""

import sys

from harness import BENCHMARKS
from wild import main

WHOLE_SHARE_TARGET = 8 / 10

if __name__ == "__main__":
    sys.exit(main(__doc__, BENCHMARKS / "wild" / "mutants", WHOLE_SHARE_TARGET))
