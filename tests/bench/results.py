"""Samples, and what they come to."""

from collections import defaultdict
from statistics import median
from typing import TypedDict

from bench.contenders import KERNEL, SPINNING


class Summary(TypedDict):
    median: float
    least: float
    most: float
    # The ratio to the kernel's figure, spinning if the program can. None if the kernel did not run.
    ratio: float | None


# By row, and then by contender.
Results = dict[str, dict[str, Summary]]


class Samples:
    def __init__(self) -> None:
        self._values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.tables: dict[str, str] = {}

    def add(self, table: str, contender: str, figures: dict[str, float]) -> None:
        for row, value in figures.items():
            self.tables[row] = table
            self._values[row][contender].append(value)

    def results(self) -> Results:
        return {row: summarise(samples) for row, samples in self._values.items()}


def summarise(samples: dict[str, list[float]]) -> dict[str, Summary]:
    baseline = median(samples.get(SPINNING.name) or samples.get(KERNEL.name) or [0])
    return {
        contender: Summary(
            median=median(values),
            least=min(values),
            most=max(values),
            ratio=median(values) / baseline if baseline else None,
        )
        for contender, values in samples.items()
    }
