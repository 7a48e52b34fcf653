"""Results as Markdown tables."""

import os
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from bench.contenders import DEVICES, Contender, Kind
from bench.results import Results, Summary
from bench.targets import Verdict

MODEL_NOTE = "model: the mlx5 path on a software card. Software cost only, with no PCIe or wire."
LEGEND = """Each cell is a median, ± half the range of the rounds, and its ratio to the kernel
(spinning, where the row has that). † Software cost only, on a model card with no PCIe or wire."""
ONLY_PLOTTED = re.compile(r", p(25|75|90|99\.99) ")


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{processor[1] if processor else platform.machine()}, {os.cpu_count()} cores, "
        f"Linux {platform.release().partition('-')[0]}, {' '.join(platform.libc_ver())}"
    )


def label(contender: Contender) -> str:
    is_software = contender.name == "model" or contender.kind in Kind.ON_CARD
    return contender.name + " †" * is_software


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell(summary: Summary | None) -> str:
    if not summary:
        return ""
    text = figure(summary["median"])
    if summary["median"] and summary["most"] > summary["least"]:
        text += f" ±{(summary['most'] - summary['least']) / 2 / abs(summary['median']):.0%}"
    return text if summary["ratio"] in (None, 1) else f"{text} ({summary['ratio']:.2f}×)"


def table(title: str, head: list[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, *rows)]
    return "\n".join([f"### {title}\n", lines[0], "|---" * len(head) + "|", *lines[1:]])


def figure_tables(
    results: Results, tables: dict[str, str], contenders: list[Contender]
) -> Iterator[str]:
    for title in dict.fromkeys(tables.values()):
        rows = [row for row in results if tables[row] == title and not ONLY_PLOTTED.search(row)]
        present = [each for each in contenders if any(each.name in results[row] for row in rows)]
        cells = ([row, *(cell(results[row].get(each.name)) for each in present)] for row in rows)
        yield table(title, ["", *map(label, present)], cells)


def target_table(verdicts: list[Verdict], contenders: list[Contender]) -> str:
    rows: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for verdict in verdicts:
        aim = f"at {'least' if verdict['at_least'] else 'most'} {figure(verdict['limit'])}"
        aim += f" × {verdict['against']}" if verdict["against"] else ""
        outcome = "met" if verdict["met"] else "**missed**"
        rows[verdict["row"], aim][verdict["contender"]] = f"{figure(verdict['value'])} {outcome}"
    devices = [each for each in contenders if each.name in DEVICES]
    cells = ([*key, *(row.get(each.name, "") for each in devices)] for key, row in rows.items())
    return table("Targets", ["", "Target", *map(label, devices)], cells)


def markdown(
    results: Results, tables: dict[str, str], verdicts: list[Verdict], contenders: list[Contender]
) -> str:
    parts = [f"{machine()}.\n\n{LEGEND}", *figure_tables(results, tables, contenders)]
    if verdicts:
        met = sum(verdict["met"] for verdict in verdicts)
        parts += [target_table(verdicts, contenders), f"{met} of {len(verdicts)} are met."]
    return "\n\n".join(parts)
