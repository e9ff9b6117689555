"""Whether a task's loss is a sum over its rows: the loss of two parts together must be the sum of theirs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from trainer.utils.seeds import seed_everything

PARTS = 4
NOISY_TRIALS = (16, 32, 64, 128, 256)  # a loss with noise in it is judged after each of these counts

Verdict = Literal["sum", "mean", "interacts"]
LossOf = Callable[[list[Any]], float]


def judge(loss_of: LossOf, parts: Sequence[list[Any]], tolerance: float, floor: float = 0.0) -> Verdict:
    """Each part is a list of rows. Rounding may account for `tolerance` of a loss, and for `floor` of any loss."""

    def trial(number: int) -> list[float]:
        first, second = parts[number % len(parts)], parts[(number + 1) % len(parts)]
        return [loss_of(first), loss_of(second), loss_of(first + second)]

    seed_everything(0)
    repeats = [loss_of(parts[0] + parts[-1]) for _ in range(3)]
    if max(repeats) - min(repeats) > tolerance / 10 * abs(repeats[0]):
        return _judge_noisy(trial)

    verdicts: list[Verdict] = []
    for number in range(len(parts)):
        one, other, both = trial(number)
        if not math.isfinite(both) or one == other == both == 0:
            continue
        rounding = tolerance * (abs(one) + abs(other))
        if abs(both - one - other) <= rounding:
            verdicts.append("sum")
        elif min(one, other) - rounding <= both <= max(one, other) + rounding:
            verdicts.append("mean")
        else:
            verdicts.append("sum" if abs(both - one - other) <= floor else "interacts")
    if 2 * verdicts.count("sum") >= len(verdicts):  # one pair may agree by chance, or differ by rounding
        return "sum"
    return "interacts" if "interacts" in verdicts else "mean"


def _judge_noisy(trial: Callable[[int], list[float]]) -> Verdict:
    """For a sum, the loss of both parts has the distribution of the sum of theirs. For a mean, that of half of it."""
    trials: list[list[float]] = []
    for count in NOISY_TRIALS:
        trials += [trial(number) for number in range(len(trials), count)]
        one, other, both = np.array(trials).T
        from_sum, from_mean = _distance(both, one + other), _distance(both, (one + other) / 2)
        if from_sum > 4.5:  # by chance, once in 100,000 times
            return "mean" if from_mean < 3 else "interacts"
        if from_sum < 1 and from_mean > 2.5:
            break
    return "sum"


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """The Mann-Whitney test of two samples of one size: how far apart they lie, in standard deviations."""
    count = len(first)
    wins = np.sign(first[:, None] - second[None, :]).sum() / 2
    return abs(wins) / math.sqrt(count * count * (2 * count + 1) / 12)
