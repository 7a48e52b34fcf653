"""The command line of scripts/bench."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import bench
from bench import plot, report
from bench.contenders import DEVICES, KERNEL, SPINNING, Contender, Kind, floor_of, peer, shunt_on
from bench.latency import percentile_row
from bench.match import arrange
from bench.measures import GROUPS, MEASURES, Comparison, Measure
from bench.results import Samples
from bench.targets import judge
from bench.turns import compare


def positive(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(word)


def variable(word: str) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if not (name.isidentifier() and equals):
        raise argparse.ArgumentTypeError(f"{word!r} is not NAME=VALUE")
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=bench.__doc__)
    add = parser.add_argument
    add("measures", nargs="*", metavar="MEASURE", help=", ".join([*MEASURES, *GROUPS]))
    add("--device", action="append", choices=DEVICES, help="only this one; may be repeated")
    add("--peer", action="append", type=Path, default=[], help="another preload library")
    add("--peer-variable", action="append", type=variable, default=[], metavar="NAME=VALUE")
    add("--rounds", type=positive, default=3)
    add("--seconds", type=positive, default=1, help="of each run")
    add("--json", action="store_true", help="print JSON in place of Markdown")
    add("--plot", type=Path, metavar="FILE", help="draw the latency percentiles as SVG")
    arguments = parser.parse_args()
    names = (name for word in arguments.measures or MEASURES for name in GROUPS.get(word, [word]))
    arguments.measures = list(dict.fromkeys(names))
    if unknown := set(arguments.measures) - set(MEASURES):
        parser.error(f"no measure is called {min(unknown)}; choose from {', '.join(MEASURES)}")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores")
    for library in arguments.peer:
        if not library.is_file():
            parser.error(f"--peer {library}: no such file")
    if len({library.name for library in arguments.peer}) < len(arguments.peer):
        parser.error("two peers have the same file name; give one another with a link")
    if arguments.plot and not {"udp", "tcp"} & set(arguments.measures):
        parser.error("--plot needs the measure udp or tcp")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"--plot {arguments.plot}: no such folder")
    return arguments


def enrol(arguments: argparse.Namespace) -> list[Contender]:
    devices = list(dict.fromkeys(arguments.device or DEVICES))
    peers = (peer(library, dict(arguments.peer_variable)) for library in arguments.peer)
    floors = filter(None, map(floor_of, devices))
    return [KERNEL, SPINNING, *map(shunt_on, devices), *peers, *floors]


def sample(measure: Measure | Comparison, who: Contender, seconds: int, samples: Samples) -> None:
    if isinstance(measure, Comparison):
        kernel, own = compare(measure.start, who, seconds, measure.is_busy)
        samples.add_pair(measure.table, who.name, own, kernel)
    else:
        with arrange(who, seconds) as match:
            samples.add(measure.table, who.name, measure.run(match))


def run(arguments: argparse.Namespace, contenders: list[Contender], samples: Samples) -> list[str]:
    """Returns what went wrong. One failed run must not cost all the others."""
    failures, started = [], time.monotonic()
    for name in arguments.measures:
        print(f"== {name} (at {time.monotonic() - started:.0f} s)", file=sys.stderr)
        measure = MEASURES[name]
        entrants = list(filter(measure.admits, contenders))
        for contender in entrants * (arguments.rounds * measure.turns if measure.repeats else 1):
            try:
                sample(measure, contender, arguments.seconds, samples)
            except (AssertionError, OSError, subprocess.SubprocessError) as error:
                failures.append(f"{name} under {contender.name}: {error}")
                print(f"FAILED: {failures[-1]}", file=sys.stderr)
    return failures


def main() -> int:
    arguments = parse_arguments()
    contenders, samples = enrol(arguments), Samples()
    failures = run(arguments, contenders, samples)
    results = samples.results()
    verdicts = list(judge(results, [each.name for each in contenders if each.kind in Kind.PEERS]))
    if arguments.json:
        document = {"note": report.MODEL_NOTE, "machine": report.machine(), "results": results}
        print(json.dumps(document | {"targets": verdicts, "failures": failures}, indent=2))
    else:
        print(report.markdown(results, samples.tables, verdicts, contenders))
    if arguments.plot and {percentile_row("udp", 50), percentile_row("tcp", 50)} & set(results):
        arguments.plot.write_text(plot.svg(results, contenders))
    if failures:
        print(f"scripts/bench: {len(failures)} of the runs failed", file=sys.stderr)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
