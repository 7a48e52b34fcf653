"""Times Shunt and the kernel side by side: interleaved, pinned, and several times over."""

import argparse
import io
import json
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from lab import PORT, SHUNT, Lab

MODEL_NOTE = "model: the mlx5 path on a software card. Software cost only, with no PCIe or wire."
NGINX = """daemon off; master_process off; pid nginx.pid; error_log stderr; events {}
http { access_log off; server { listen %d; return 200 ok; } }"""

Figures = dict[str, float]


@dataclass(frozen=True)
class Contender:
    name: str
    variables: dict[str, str] = field(default_factory=dict)
    spins: bool = False  # sockperf itself polls, where Shunt would


def shunt_on(device: str) -> Contender:
    library = str(SHUNT.with_name("libshunt.so"))
    return Contender(
        device, {"LD_PRELOAD": library, "SHUNT_INTERFACES": "wire0", "SHUNT_DEVICE": device}
    )


class Match:
    """A server and a client, each on its own host and core, both under one contender."""

    def __init__(self, lab: Lab, contender: Contender, seconds: int) -> None:
        self.lab, self.contender, self.seconds = lab, contender, seconds
        self.address = lab.near.address

    def run(
        self, server: Sequence[object], client: Sequence[object], profile: str = "default"
    ) -> str:
        variables = self.contender.variables | {"SHUNT_PROFILE": profile}
        if self.contender.name == "model":
            variables["SHUNT_MODEL_CABLE"] = str(self.lab.folder / "cable")
        prefix = ["env", *(f"{name}={value}" for name, value in variables.items())]
        first, *_, last = sorted(os.sched_getaffinity(0))
        self.lab.near.serve("taskset", "-c", first, *prefix, *server)
        started = self.lab.far.start("taskset", "-c", last, *prefix, *client)
        return started.finish()


def number(pattern: str, text: str) -> float:
    found = re.search(pattern, text)
    assert found, f"no {pattern!r} in:\n{text}"
    return float(found[1])


def ping_pong(protocol: str, match: Match) -> Figures:
    options: list[object] = ["--ip", match.address, "--port", PORT]
    options += ["--tcp"] * (protocol == "tcp") + ["--nonblocked"] * match.contender.spins
    timing: list[object] = ["--msg-size", 64, "--time", match.seconds, "--mps", 2_000_000]
    report = match.run(
        ["sockperf", "server", *options], ["sockperf", "ping-pong", *options, *timing], "latency"
    )
    return {
        f"{protocol} half round trip, p{rank:g} (us)": number(rf"{rank:.3f} =\s+([\d.]+)", report)
        for rank in (50, 99, 99.9)
    }


def redis(clients: int, match: Match) -> Figures:
    requests = match.seconds * 50_000
    report = match.run(
        ["redis-server", "--port", PORT, "--protected-mode", "no", "--save", ""],
        ["redis-benchmark", "-h", match.address, "-p", PORT, "-c", clients, "-n", requests]
        + ["-t", "get", "--csv"],
        "latency",
    )
    return {f"Redis GET, {clients} clients (1/s)": number(r'"GET","([\d.]+)"', report)}


def iperf(match: Match) -> Figures:
    report = match.run(
        ["iperf3", "--server", "--port", PORT],
        ["iperf3", "--client", match.address, "--port", PORT, "--time", match.seconds, "--json"],
    )
    return {"iperf3 (Gbit/s)": json.loads(report)["end"]["sum_received"]["bits_per_second"] / 1e9}


def short_connections(match: Match) -> Figures:
    settings = match.lab.write("nginx.conf", NGINX % PORT)
    report = match.run(
        ["nginx", "-p", match.lab.folder, "-c", settings],
        ["wrk", "-t1", "-c8", f"-d{match.seconds}", "-H", "Connection: close"]
        + [f"http://{match.address}:{PORT}/"],
    )
    return {"wrk, a connection per request (1/s)": number(r"Requests/sec:\s+([\d.]+)", report)}


MEASURES: dict[str, Callable[[Match], Figures]] = {
    "udp": partial(ping_pong, "udp"),
    "tcp": partial(ping_pong, "tcp"),
    "redis-1": partial(redis, 1),
    "redis-50": partial(redis, 50),
    "iperf3": iperf,
    "wrk": short_connections,
}


def measure(name: str, contender: Contender, seconds: int) -> Figures:
    # The lab ends by printing its programs' output, which only a failing test needs.
    with redirect_stdout(io.StringIO()), ExitStack() as cleanup:
        lab = Lab("kernel", cleanup)
        lab.join(77, (lab.near, "wire0"), (lab.far, "wire0"))
        return MEASURES[name](Match(lab, contender, seconds))


def summarise(samples: dict[str, list[float]]) -> dict[str, Figures]:
    """Ratios are to the best that the kernel does: spinning, where the program can."""
    baseline = statistics.median(samples.get("kernel-spinning") or samples["kernel"])
    return {
        contender: {
            "median": statistics.median(values),
            "least": min(values),
            "most": max(values),
            "ratio": statistics.median(values) / baseline,
        }
        for contender, values in samples.items()
    }


def print_table(results: dict[str, dict[str, Figures]]) -> None:
    for row, contenders in results.items():
        print(f"\n{row}")
        for name, figures in contenders.items():
            spread = f"{figures['least']:.2f} to {figures['most']:.2f}"
            print(f"  {name:<16}{figures['median']:>12.2f}  x{figures['ratio']:<6.2f} ({spread})")
    print(f"\n{MODEL_NOTE}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--device", action="append", choices=["packet", "xdp", "model"])
    parser.add_argument("--peer", action="append", type=Path, help="another preload library")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=2, help="of each run")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(MEASURES):
        parser.error(f"no measure is called {min(unknown)}; choose from {', '.join(MEASURES)}")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("it needs two cores")
    contenders = [Contender("kernel"), Contender("kernel-spinning", spins=True)]
    contenders += map(shunt_on, arguments.device or ["packet", "xdp", "model"])
    for peer in arguments.peer or []:
        if not peer.is_file():
            parser.error(f"--peer {peer}: no such file")
        contenders.append(Contender(peer.name, {"LD_PRELOAD": str(peer.resolve())}))

    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name in arguments.measures or MEASURES:
        print(f"== {name}", file=sys.stderr)
        entrants = [each for each in contenders if name in ("udp", "tcp") or not each.spins]
        for contender in entrants * arguments.rounds:
            for row, value in measure(name, contender, arguments.seconds).items():
                samples[row][contender.name].append(value)
    results = {row: summarise(values) for row, values in samples.items()}
    if arguments.json:
        print(json.dumps({"note": MODEL_NOTE, "results": results}, indent=2))
    else:
        print_table(results)


if __name__ == "__main__":
    main()
