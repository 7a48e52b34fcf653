"""From samples to verdicts, tables and the plot."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from bench import plot, report
from bench.contenders import KERNEL, SPINNING, Contender, Kind, shunt_on
from bench.latency import RANKS, percentile_row
from bench.match import probe
from bench.results import Samples
from bench.targets import judge

TESTS = Path(__file__).parents[1]
CONTENDERS = [KERNEL, SPINNING, shunt_on("packet"), shunt_on("model")]
MEDIAN = percentile_row("udp", 50)


def samples_of(row: str, values: dict[str, list[float]]) -> Samples:
    samples = Samples()
    for contender, rounds in values.items():
        for value in rounds:
            samples.add("Table", contender, {row: value})
    return samples


def run(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-B", "-m", "bench", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": f"{TESTS}:{TESTS / 'e2e'}"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_a_latency_is_judged_against_each_kernel() -> None:
    values = {"kernel": [10.0], "kernel-spinning": [4.0], "packet": [9.0, 2.0, 3.0]}
    results = samples_of(MEDIAN, values).results()

    assert results[MEDIAN]["packet"] == {"median": 3, "least": 2, "most": 9, "ratio": 0.75}
    verdicts = [(each["against"], each["value"], each["met"]) for each in judge(results, [])]
    assert verdicts == [("kernel-spinning", 0.75, True), ("kernel", 0.3, False)]


def test_a_rate_must_reach_its_target() -> None:
    samples = samples_of("iperf3 (Gbit/s)", {"kernel": [20], "packet": [18], "xdp": [17]})

    verdicts = judge(samples.results(), [])

    assert {each["contender"]: each["met"] for each in verdicts} == {"packet": True, "xdp": False}


def test_a_run_that_took_turns_with_the_kernel_is_judged_against_that_run_alone() -> None:
    samples, row = Samples(), "Redis SET of 16 KB (1/s)"
    for device, own, kernel in ("packet", 10, 10), ("xdp", 90, 100), ("xdp", 180, 200):
        samples.add_pair("Table", device, {row: own}, {row: kernel})

    verdicts = [(each["value"], each["met"]) for each in judge(samples.results(), [])]

    assert verdicts == [(1, True), (0.9, False)]


def test_work_on_another_thread_counts_against_recv() -> None:
    samples = samples_of("udp recv (instructions)", {"mlx5": [300]})
    samples.add("Table", "mlx5", {"udp exchange, on other threads (instructions)": 60})

    (verdict,) = judge(samples.results(), [])

    assert (verdict["value"], verdict["met"]) == (360, False)


def test_a_target_against_a_peer_needs_one() -> None:
    results = samples_of("tcp send (ns inside)", {"mlx5": [100], "libvma.so": [250]}).results()

    assert list(judge(results, [])) == []
    assert [(each["value"], each["met"]) for each in judge(results, ["libvma.so"])] == [(0.4, True)]


def test_tables_mark_software_figures_and_misses() -> None:
    samples = samples_of(MEDIAN, {"kernel-spinning": [4], "model": [0.9, 1, 1.1]})
    results = samples.results()

    lines = report.markdown(results, samples.tables, list(judge(results, [])), CONTENDERS)

    assert "|  | kernel-spinning | model † |" in lines
    assert f"| {MEDIAN} | 4 | 1 ±10% (0.25×) |" in lines
    assert f"| {MEDIAN} | at most 0.2 × kernel-spinning |  | 0.25 **missed** |" in lines


def test_the_plot_draws_a_slower_contender_higher() -> None:
    peer, samples = Contender("a&b.so", Kind.PEER), Samples()
    for name, time in (KERNEL.name, 10), (peer.name, 1):
        samples.add("Table", name, {percentile_row("tcp", rank): time for rank in RANKS})

    picture = ElementTree.fromstring(plot.svg(samples.results(), [*CONTENDERS, peer]))

    curves = (each.get("points", "").split() for each in picture)
    heights = [{point.split(",")[1] for point in c} for c in curves if len(c) == len(RANKS)]
    assert heights == [{f"{plot.TOP + plot.HEIGHT / 2:.1f}"}, {f"{plot.TOP + plot.HEIGHT:.1f}"}]
    assert peer.name in picture.itertext()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["sctp"], "no measure is called sctp"),
        (["--rounds", 0], "at least 1"),
        (["--peer", "/no/such.so"], "no such file"),
        (["--peer-variable", "VMA_SPEC"], "is not NAME=VALUE"),
        (["wrk", "--plot", "plot.svg"], "needs the measure udp or tcp"),
    ],
)
def test_a_mistake_is_named(arguments: list[object], cause: str) -> None:
    result = run(*arguments)

    assert result.returncode == 2 and cause in result.stderr


def test_every_probe_compiles() -> None:
    sources = (TESTS / "bench/probes").glob("*.c")

    assert [probe(source.stem).is_file() for source in sources].count(True) > 1


def test_a_short_run_prints_json() -> None:
    result = run("no-socket", "--device", "packet", "--json")

    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert document["results"]["threads without a socket (extra)"]["packet"]["median"] == 0
    assert len(document["targets"]) == 3 and "no PCIe or wire" in document["note"]
