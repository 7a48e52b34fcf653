"""What the reports of the two executions mean."""

import difflib

from runner.execution import Report

KERNEL_SHARE = 0.1  # a bypassed kernel sees less than this share of the measured traffic


def baseline_faults(kernel: Report) -> list[str]:
    """Reasons why the run on the kernel cannot serve as the standard."""
    faults = list(kernel.faults)
    if not any(note.startswith("subject:") for note in kernel.notes):
        faults.append("the subject recorded nothing")
    if not kernel.warmups or any(seen < 0.9 * sent for seen, sent in kernel.warmups):
        faults.append("no warm-up, or the kernel's counters did not show it")
    return faults


def compare(kernel: Report, wrapped: Report, check_bypass: bool) -> tuple[str, list[str]]:
    """Returns the verdict and its explanation."""
    diff = difflib.unified_diff(kernel.notes, wrapped.notes, "kernel", "wrapped", n=1, lineterm="")
    differences = [*diff, *wrapped.faults]
    if len(wrapped.warmups) != len(kernel.warmups):
        differences.append("a warm-up did not complete")
    leaks = [
        f"the kernel counted {seen} packets during a warm-up of {sent}"
        for seen, sent in wrapped.warmups
        if check_bypass and seen >= KERNEL_SHARE * sent
    ]
    if differences:
        return "differs", differences + leaks + wrapped.output
    return ("not bypassed", leaks) if leaks else ("same", [])
