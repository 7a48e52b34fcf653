"""Long runs under faults and load. Each prints its figures, and fails if one is out of bounds."""

import argparse
import io
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from itertools import chain, product
from pathlib import Path
from statistics import fmean

from testbed.clients import echo
from testbed.crowds import Crowd
from testbed.hubs import DRAIN, NEGLECT, Hub, echo_insistently
from testbed.lab import Lab, Meter
from testbed.links import CONDITIONS, Crossing
from testbed.scaling import USUAL_SIZES, cost
from testbed.streams import Tools

LEAST_GOODPUT = 0.8
LEAST_BYPASS = 0.95
# Caches and other programs make the same work dearer by up to this factor.
NOISE = 1.5
FLOODED = {"read": DRAIN, "unread": NEGLECT}


@contextmanager
def quiet_cleanup() -> Iterator[ExitStack]:
    """A lab prints what its programs said as it closes, which matters only after a failure."""
    with ExitStack() as cleanup:
        yield cleanup
        with redirect_stdout(io.StringIO()):
            cleanup.close()


def joined_lab(device: str, cleanup: ExitStack) -> Lab:
    lab = Lab(device, cleanup)
    lab.join(77, (lab.near, "wire0"), (lab.far, "wire0"))
    return lab


def cross(name: str, congestion: str, tools: Tools, options: argparse.Namespace) -> bool:
    """Runs the kernel, Shunt sending and Shunt receiving at once, so that load hits all alike."""
    conditions = CONDITIONS[name]
    with quiet_cleanup() as cleanup:
        start = partial(Crossing, cleanup, tools, conditions=conditions, congestion=congestion)
        seeds = range(options.seed, options.seed + conditions.copies)
        roles = ("kernel", True), (options.device, True), (options.device, False)
        teams = [[start(d, near_sends=sends, seed=seed) for seed in seeds] for d, sends in roles]

        def megabits() -> list[float]:
            return [fmean(each.received() for each in team) * 8e-6 for team in teams]

        time.sleep(1)
        before, started = megabits(), time.monotonic()
        time.sleep(options.seconds)
        shares = [fmean(each.bypassed() for each in team) for team in teams[1:]]
        if "blackout" in conditions.link:
            for each in chain(*teams):
                each.black_out()
            time.sleep(conditions.link["blackout"] / 1e6 + options.seconds)
        elapsed = time.monotonic() - started
        kernel, *shunt = (
            (now - then) / elapsed for now, then in zip(megabits(), before, strict=True)
        )
        for each in chain(*teams):
            each.writer.process.close_input()
        for each in chain(*teams):
            each.finish()
    cells = (
        f"{rate / kernel:>9.2f}{share:>10.1%}" for rate, share in zip(shunt, shares, strict=True)
    )
    print(f"{name:<13}{congestion:<8}{kernel:>8.1f}", *cells, flush=True)
    is_quick = not conditions.is_judged or min(shunt) >= LEAST_GOODPUT * kernel
    return is_quick and min(shares) >= LEAST_BYPASS


def links(tools: Tools, options: argparse.Namespace) -> bool:
    print(f"{'':<21}{'kernel':>8}{'Shunt sends':>20}{'Shunt receives':>20}")
    print(f"{'':<21}{'Mbit/s':>8}", *[f"{'ratio':>9}{'bypassed':>10}"] * 2)
    names, algorithms = options.link or CONDITIONS, options.congestion or ["cubic", "bbr"]
    return all([cross(name, each, tools, options) for each in algorithms for name in names])


def churn(tools: Tools, options: argparse.Namespace) -> bool:
    with quiet_cleanup() as cleanup:
        crowd = Crowd(joined_lab(options.device, cleanup), tools, options.seed)
        crowd.warm_up()
        usages = {"before": crowd.usage_at_rest()}
        started = time.monotonic()
        crowd.hold(options.connections)
        usages["open"], meter = crowd.usage(), Meter(crowd.lab.near)
        print(f"{options.connections} connections opened in {time.monotonic() - started:.0f} s")
        opened, started = crowd.totals, time.monotonic()
        while time.monotonic() - started < 60 * options.minutes:
            crowd.churn(steps=200, pause=0.01)
        done = crowd.totals - opened
        bypassed = 1 - meter.octets() / done["bytes"]
        usages["churned"] = crowd.usage()
        crowd.hold(0)
        leaks = crowd.leaks_since(usages["before"])
        usages["after"] = crowd.usage_at_rest()
        crowd.finish()
    print(*(f"{name}: {count:,}" for name, count in done.items()), sep=", ")
    print(f"the kernel carried {1 - bypassed:.1%} as many bytes, handshakes and closes included")
    print(f"{'':<24}", *(f"{moment:>9}" for moment in usages))
    for name in usages["before"]:
        print(f"{name:<24}", *(f"{usage[name]:>9}" for usage in usages.values()))
    return bypassed > 0.8 and not leaks


def floods(_: Tools, options: argparse.Namespace) -> bool:
    print(f"{'':<16}{'TCP echoes/s':>14}{'slowest, ms':>14}{'UDP lost':>14}")
    rates = {}
    for (name, port), device in product(FLOODED.items(), ["kernel", options.device]):
        with quiet_cleanup() as cleanup:
            hub = Hub(joined_lab(device, cleanup))
            stream, datagrams = hub.connect_both()
            flooder, end = hub.flood(port), time.monotonic() + options.seconds
            waits, lost = list[float](), 0
            while (started := time.monotonic()) < end:
                echo([stream], 1)
                waits.append(time.monotonic() - started)
                lost += echo_insistently(datagrams, len(waits))
            flooder.assert_running()
        rates[name, device] = 1 / fmean(waits)
        figures = f"{1 / fmean(waits):>14.0f}{1000 * max(waits):>14.1f}{lost / len(waits):>14.2%}"
        print(f"{name:<8}{device:<8}{figures}", flush=True)
    return all(rates[name, options.device] > rates[name, "kernel"] / 4 for name in FLOODED)


def scale(_: Tools, options: argparse.Namespace) -> bool:
    print(f"{'':<12}{'size':>6}{'accelerated':>12}{'CPU ms':>10}{'KiB':>10}{'kernel CPU ms':>15}")
    linear = True
    for job, usual in USUAL_SIZES.items():
        rows = []
        for size in usual, 10 * usual:
            with quiet_cleanup() as cleanup:
                shunt = cost(joined_lab(options.device, cleanup), job, size)
                kernel = cost(joined_lab("kernel", cleanup), job, size)
            figures = (
                f"{shunt['accelerated']:>12}{1000 * shunt['seconds']:>10.0f}{shunt['KiB']:>10}"
            )
            print(f"{job:<12}{size:>6}{figures}{1000 * kernel['seconds']:>15.0f}", flush=True)
            rows.append((shunt["seconds"], shunt["KiB"], kernel["seconds"]))
        seconds, kib, kernel_seconds = (b / max(a, 1e-9) for a, b in zip(*rows, strict=True))
        # If the kernel's own time grows faster than the job, Shunt's may grow as much.
        linear &= seconds < NOISE * max(10, kernel_seconds) and (
            kib < NOISE * 10 or rows[1][1] < 512
        )
    return linear


PARTS = {"links": links, "churn": churn, "floods": floods, "scale": scale}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", default="packet", choices=["packet", "xdp", "model"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--link", action="append", choices=CONDITIONS)
    parser.add_argument("--congestion", action="append", choices=["cubic", "bbr", "reno"])
    parser.add_argument("--seconds", type=float, default=15, help="on each link, and of each flood")
    parser.add_argument("--minutes", type=float, default=10, help="of churn")
    parser.add_argument("--connections", type=int, default=10_000)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {min(unknown)}; choose from {', '.join(PARTS)}")

    with tempfile.TemporaryDirectory(prefix="shunt-soak-") as folder:
        tools, failed = Tools.build(Path(folder)), []
        for name in options.parts or PARTS:
            print(f"== {name}", flush=True)
            if not PARTS[name](tools, options):
                failed.append(name)
    if failed:
        sys.exit(f"scripts/soak: out of bounds: {', '.join(failed)}")


if __name__ == "__main__":
    main()
