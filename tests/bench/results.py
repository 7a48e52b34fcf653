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
        # The ratios of the runs that took turns with the kernel.
        self._ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.tables: dict[str, str] = {}

    def add(self, table: str, contender: str, figures: dict[str, float]) -> None:
        for row, value in figures.items():
            self.tables[row] = table
            self._values[row][contender].append(value)

    def add_pair(
        self, table: str, contender: str, figures: dict[str, float], kernel: dict[str, float]
    ) -> None:
        self.add(table, KERNEL.name, kernel)
        self.add(table, contender, figures)
        for row, value in figures.items():
            self._ratios[row][contender].append(value / kernel[row])

    def results(self) -> Results:
        results = {row: summarise(samples) for row, samples in self._values.items()}
        for row, ratios in self._ratios.items():
            for contender, each in ratios.items():
                results[row][contender]["ratio"] = median(each)
        return results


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
