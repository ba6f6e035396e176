"""What each strategy earns, on races that are modelled in the tests' simulator.

    python benchmarks/strategies.py [--seeds N] [--trials N]

Each strategy is run alone, and the search is run without it. A race that isn't found counts as
taking all the trials. The simulator has no tasks, collectives, GPUs or native threads, so the
strategies for those show only in find_races.py, which says which strategy found each real case.
"""

import argparse
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import programs
from simulator import Simulator

from pytest_raceprobe.search.strategies import STRATEGIES


def measure(names, seeds, trials):
    """Return the share of searches that found their race, and the mean number of trials."""
    found, spent = [], []
    for race in programs.ALL:
        for seed in range(seeds):
            simulator = Simulator(race(), seed)
            found.append(simulator.search(trials, names) is not None)
            spent.append(len(simulator.origins))
    return f"{statistics.mean(found):.0%} | {statistics.mean(spent):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()
    names = [strategy.name for strategy in STRATEGIES]
    print("| strategy | alone: found | trials | left out: found | trials |")
    print("|---|--:|--:|--:|--:|")
    print(f"| all | {measure(names, args.seeds, args.trials)} | | |")
    for name in names:
        others = [other for other in names if other != name]
        cells = (measure(chosen, args.seeds, args.trials) for chosen in ([name], others))
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
