"""Exact binomial statistics in pure Python, so that the plugin needs neither NumPy nor SciPy."""

import math
from collections.abc import Sequence
from functools import lru_cache

from pytest_raceprobe.experiment.compare import chance_of_split
from pytest_raceprobe.report.model import Counts

ALPHA = 0.05
MOST_TRIALS_ADVISED = 10_000_000


@lru_cache(maxsize=4096)
def interval(failures: int, trials: int) -> tuple[float, float] | None:
    """The Clopper-Pearson two-sided 95% interval for a failure rate; None with no trials."""
    if trials <= 0:
        return None
    passes = trials - failures
    low = _beta_quantile(ALPHA / 2, failures, passes + 1) if failures else 0.0
    high = _beta_quantile(1 - ALPHA / 2, failures + 1, passes) if passes else 1.0
    return low, high


def rate(counts: Counts) -> float:
    return counts.failures / counts.trials if counts.trials else 0.0


def fisher_p(first: Counts, second: Counts) -> float:
    """Fisher's exact test that two rates are equal: twice the smaller one-sided p-value.

    Doubling a tail, unlike adding up all less likely tables, bounds the error in each direction,
    and a comparison always states a direction.
    """
    if not first.trials or not second.trials:
        return 1.0
    high, low = sorted((first, second), key=rate, reverse=True)
    return min(1.0, 2 * chance_of_split(high, low))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, in the order given."""
    adjusted = [1.0] * len(p_values)
    floor = 0.0
    for step, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        floor = max(floor, min(1.0, p_values[index] * (len(p_values) - step)))
        adjusted[index] = floor
    return adjusted


@lru_cache(maxsize=4096)
def trials_to_decide(first: Counts, second: Counts, alpha: float) -> int | None:
    """About how many more trials on each side bring `fisher_p` to `alpha`, if both rates hold.

    None if that is more than MOST_TRIALS_ADVISED.
    """

    def decides(more: int) -> bool:
        grown = (
            Counts(c.trials + more, round(rate(c) * (c.trials + more))) for c in (first, second)
        )
        return fisher_p(*grown) <= alpha

    too_few, enough = 0, 1
    while not decides(enough):
        if enough >= MOST_TRIALS_ADVISED:
            return None
        too_few, enough = enough, min(enough * 4, MOST_TRIALS_ADVISED)
    while enough - too_few > max(1, enough // 100):
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if decides(middle) else (middle, enough)
    return enough


def _beta_quantile(p: float, a: int, b: int) -> float:
    """Newton's method, kept inside a shrinking bracket."""
    if a > b:  # floats are finer near 0 than near 1
        return 1 - _beta_quantile(1 - p, b, a)
    if a == 1:
        return -math.expm1(math.log1p(-p) / b)
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    low, high, x = 0.0, 1.0, a / (a + b)
    for _ in range(200):
        front = math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta)
        if x < (a + 1) / (a + b + 2):
            excess = front * _beta_fraction(x, a, b) / a - p
        else:
            excess = 1 - front * _beta_fraction(1 - x, b, a) / b - p
        low, high = (low, x) if excess > 0 else (x, high)
        step = excess * x * (1 - x) / front if front else math.inf
        if abs(step) <= 1e-9 * x:
            return x - step
        x = x - step if low < x - step < high else (low + high) / 2
    return x


def _beta_fraction(x: float, a: int, b: int) -> float:
    """The incomplete beta function's continued fraction, by Lentz's method."""
    tiny = 1e-300
    c, d = 1.0, 1 / (1 - (a + b) * x / (a + 1) or tiny)
    value = d
    for m in range(1, b + 1):  # the fraction ends at m = b, since b is whole
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for numerator in (even, odd):
            d = 1 / (1 + numerator * d or tiny)
            c = 1 + numerator / c or tiny
            value *= c * d
        if abs(c * d - 1) < 1e-14:
            break
    return value
