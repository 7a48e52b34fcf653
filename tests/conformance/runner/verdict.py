"""What the reports of the two executions mean."""

import difflib

from runner.execution import Report
from support.constants import ACCELERATED, PROBE_MESSAGES

KERNEL_SHARE = 0.1  # a bypassed kernel sees less than this share of the measured traffic


def baseline_faults(kernel: Report) -> list[str]:
    """Reasons why the run on the kernel cannot serve as the standard."""
    faults = list(kernel.faults)
    if not any(note.startswith("subject:") for note in kernel.notes):
        faults.append("the subject recorded nothing")
    if not kernel.warmups or any(seen < 0.9 * sent for seen, sent in kernel.warmups):
        faults.append("no warm-up, or the kernel's counters did not show it")
    return faults


def wrong_endings(stated: tuple[str, ...], wrapped: Report) -> list[str]:
    """Where the subject's warmed sockets did not end as their scenario states."""
    outcomes = [entry.outcome for entry in wrapped.endings.values()]
    if len(outcomes) != len(stated):
        return [f"the scenario states {list(stated)}, but its sockets ended as {outcomes}"]
    wrong = []
    for number, (expected, inode) in enumerate(zip(stated, wrapped.endings, strict=True), 1):
        entry, seen = wrapped.endings[inode], wrapped.probes.get(inode, 0)
        if entry.outcome == "quiet" and entry.may_be_quiet:
            continue  # A busy machine can hold any scenario up for that long.
        if entry.outcome not in expected.split(" or "):
            wrong.append(f"socket {number} ended as {entry.outcome}, and not as {expected}")
        elif expected == ACCELERATED and seen >= PROBE_MESSAGES // 4:
            wrong.append(f"the kernel counted {seen} packets of socket {number}'s probe")
    return wrong


def compare(
    kernel: Report, wrapped: Report, must_bypass: bool, ends: tuple[str, ...] | None
) -> tuple[str, list[str]]:
    """Returns the verdict and its explanation. Without `ends`, sockets may end in any way."""
    diff = difflib.unified_diff(kernel.notes, wrapped.notes, "kernel", "wrapped", n=1, lineterm="")
    differences = [*diff, *wrapped.faults]
    if len(wrapped.warmups) != len(kernel.warmups):
        differences.append("a warm-up did not complete")
    leaks = [
        f"the kernel counted {seen} packets during a warm-up of {sent}"
        for seen, sent in wrapped.warmups
        if must_bypass and seen >= KERNEL_SHARE * sent
    ]
    if differences:
        return "differs", differences + leaks + wrapped.output
    if leaks:
        return "not bypassed", leaks
    wrong = wrong_endings(ends, wrapped) if ends is not None else []
    return ("wrong ending", wrong) if wrong else ("same", [])
