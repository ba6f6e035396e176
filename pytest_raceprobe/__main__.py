import sys

from pytest_raceprobe.cli import main

sys.exit(main())
