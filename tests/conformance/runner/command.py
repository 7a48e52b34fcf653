"""Run each scenario on the kernel's sockets, then under a wrapper, and compare."""

import argparse
import dataclasses
import os
import shlex
import shutil
import signal
import sys
from fnmatch import fnmatch
from pathlib import Path

from runner.baseline import on_kernel
from runner.execution import SUITE, Scenario, execute
from runner.orphans import Orphans
from runner.verdict import baseline_faults, compare
from support.loading import load, stated_ends


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--wrap",
        type=shlex.split,
        default=[],
        metavar="'COMMAND PREFIX'",
        help="what the subject runs under",
    )
    add("--both", action="store_true", help="wrap the peer too")
    add("--local", action="store_true", help="play both halves on one host, both wrapped")
    add("--dir", type=Path, default=SUITE / "scenarios", help="where the scenarios are")
    add("--baselines", type=Path, metavar="DIR", help="keep and reuse the kernel's runs there")
    add("--shunt", type=Path, metavar="PATH", help="the command that reads the counters")
    add("--no-bypass-check", action="store_true", help="compare behaviour only")
    add("--except", dest="left_out", action="append", default=[], metavar="NAME", help="omit these")
    add("-v", "--verbose", action="store_true", help="print observations that agree")
    add("names", nargs="*", metavar="NAME", help="a topic, a scenario or a glob")
    return parser


def matches(scenario: Scenario, wanted: str) -> bool:
    return any(fnmatch(name, wanted) for name in (scenario.topic, scenario.name, str(scenario)))


def choose(parser: argparse.ArgumentParser, directory: Path, names: list[str]) -> list[Scenario]:
    paths = sorted(directory.absolute().glob("[!.]*.py"))
    found = [
        Scenario(path, name, stated_ends(halves))
        for path in paths
        for name, halves in load(str(path)).items()
    ]
    for wanted in names:
        if not any(matches(scenario, wanted) for scenario in found):
            parser.error(f"no scenario in {directory} matches {wanted!r}")
    return [scenario for scenario in found if any(matches(scenario, name) for name in names)]


def find_shunt(parser: argparse.ArgumentParser, wrapper: list[str]) -> Path:
    """The `shunt` command among the wrapper's words."""
    for word in wrapper:
        if Path(word).name == "shunt" and (found := shutil.which(word)):
            return Path(found)
    parser.error("--wrap does not run shunt, so give --shunt or --no-bypass-check")


def isolate() -> None:
    """Starts this command again in namespaces of its own, unless that has been done."""
    if os.environ.pop("CONFORMANCE_UNSHARED", None) == str(os.getpid()):
        return
    os.environ["CONFORMANCE_UNSHARED"] = str(os.getpid())
    os.environ["PATH"] = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"
    user = ["--user", "--map-root-user"] if os.geteuid() else []
    command = [sys.executable, "-B", str(SUITE / "run"), *sys.argv[1:]]
    os.execvp("unshare", ["unshare", *user, "--mount", "--net", *command])


def judge(scenario: Scenario, args: argparse.Namespace, orphans: Orphans) -> tuple[str, list[str]]:
    if args.shunt and not scenario.ends:
        return "error", ["it has no `ends`, to state how its sockets end up"]
    kernel = on_kernel(scenario, args.baselines, orphans)
    if faults := baseline_faults(kernel):
        return "error", ["in the kernel run:", *faults, *kernel.output]
    wrappers = {"subject": args.wrap, "peer": args.wrap if args.both or args.local else []}
    # Shared memory carries only TCP, and the stated endings are those on a device.
    shunt = None if args.local else args.shunt
    must_bypass = bool(args.shunt) and not (args.local and kernel.warms_datagrams)
    wrapped = execute(scenario, wrappers, orphans, shunt)
    verdict, detail = compare(kernel, wrapped, must_bypass, scenario.ends if shunt else None)
    return verdict, kernel.notes if verdict == "same" and args.verbose else detail


def main() -> int:
    parser = make_parser()
    args = parser.parse_intermixed_args()
    chosen = choose(parser, args.dir, args.names or ["*"])
    left_out = choose(parser, args.dir, args.left_out)
    chosen = [dataclasses.replace(it, is_local=args.local) for it in chosen if it not in left_out]
    args.shunt = None if args.no_bypass_check else args.shunt or find_shunt(parser, args.wrap)
    isolate()
    orphans = Orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))

    passed = 0
    for scenario in chosen:
        try:
            verdict, detail = judge(scenario, args, orphans)
        except (FileNotFoundError, PermissionError) as error:
            parser.error(str(error))
        passed += verdict == "same"
        indented = (" " * 15 + line for line in detail)
        print(f"{verdict:<13}{scenario}", *indented, sep="\n", flush=True)
    print(f"{passed} passed, {len(chosen) - passed} failed")
    return int(passed != len(chosen))
