"""Runs probes/counted.c under callgrind, and reads what each of its rounds cost."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

MEASURED = "measured_"
PROBE = "counted"
ALLOCATOR = re.compile(r"(\b|_)(m|c|re|aligned_)alloc$|memalign$|^operator new|__rust_alloc")
# The vDSO serves these without a system call, but valgrind hides the vDSO.
CLOCK = re.compile("clock_gettime|gettimeofday")
STAND_IN = "libshunt_stand_in.so"
MAIN_THREAD = "1"
# glibc makes a long copy with `rep movsb`, which valgrind counts once for each byte.
NO_REP_MOVSB = "glibc.cpu.x86_rep_movsb_threshold=0x1000000"


@dataclass
class Round:
    """What the measured functions cost between two dumps, with all that they call."""

    instructions: Counter[str] = field(default_factory=Counter)
    system_calls: int = 0
    allocations: int = 0


@dataclass
class Profile:
    phases: dict[str, list[Round]] = field(default_factory=lambda: defaultdict(list))
    # Instructions on the other threads, apart from the card's, in all phases together.
    elsewhere: int = 0
    seconds: float = 0


@dataclass
class Cost:
    """A function's own cost or, if it has a `callee`, that of its calls to that."""

    library: str
    function: str
    callee: str
    calls: int
    instructions: int
    system_calls: int


def command(folder: Path) -> list[str]:
    """The profile goes to a file in `folder` that is named after the process's id."""
    options = f"""tool=callgrind quiet vgdb=no fair-sched=yes instr-atstart=no
        toggle-collect={MEASURED}* collect-atstart=yes collect-systime=yes separate-threads=yes
        combine-dumps=yes compress-strings=no compress-pos=no""".split()
    flags = (f"--{each}" for each in [*options, f"callgrind-out-file={folder}/%p"])
    return ["env", f"GLIBC_TUNABLES={NO_REP_MOVSB}", "valgrind", *flags]


def read(output: Path) -> Profile:
    profile = Profile()
    for part in output.read_text().split("\nthread: ")[1:]:
        phase = re.search(r"Client Request: (\S+)", part)
        if part.partition("\n")[0] != MAIN_THREAD:
            profile.elsewhere += unless_the_cards(part)
        elif phase:
            profile.phases[phase[1]].append(round_in(part))
    return profile


def costs(part: str) -> Iterator[Cost]:
    names = {"ob": "", "fn": "", "cfn": "", "calls": "0"}
    for line in part.splitlines():
        key, _, value = line.partition("=")
        if key in names:
            names[key] = value
        elif line[:1].isdigit():
            _, instructions, system_calls, *_ = map(int, [*line.split(), "0", "0"])
            library, calls = Path(names["ob"]).name, int(names["calls"].split()[0])
            yield Cost(library, names["fn"], names["cfn"], calls, instructions, system_calls)
            names |= {"cfn": "", "calls": "0"}


def round_in(part: str) -> Round:
    total = Round()
    for cost in costs(part):
        if cost.function.startswith(MEASURED):
            total.instructions[cost.function.removeprefix(MEASURED)] += cost.instructions
            total.system_calls += cost.system_calls
        if enters(CLOCK, cost) and cost.library != PROBE:
            total.system_calls -= cost.system_calls
        if enters(ALLOCATOR, cost):
            total.allocations += cost.calls
    return total


def enters(functions: re.Pattern[str], cost: Cost) -> bool:
    return bool(functions.search(cost.callee)) and not functions.search(cost.function)


def unless_the_cards(part: str) -> int:
    """A thread's instructions, or 0 if it is the one that runs the model."""
    libraries = Counter[str]()
    for cost in costs(part):
        if not cost.callee:
            libraries[cost.library] += cost.instructions
    others = (count for name, count in libraries.items() if not name.startswith(("libc.", "ld-")))
    return libraries.total() if libraries[STAND_IN] < max(others, default=0) else 0
