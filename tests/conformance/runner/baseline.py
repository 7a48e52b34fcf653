"""The run on the kernel, which several wrappers can be compared with."""

import dataclasses
import json
import os
from pathlib import Path

from runner.execution import Report, Scenario, execute
from runner.orphans import Orphans
from runner.verdict import baseline_faults


def on_kernel(scenario: Scenario, kept_in: Path | None, orphans: Orphans) -> Report:
    """Plays the scenario without a wrapper, unless `kept_in` has a sound report of that."""
    if kept_in is None:
        return execute(scenario, {}, orphans)
    path = kept_in / f"{scenario}.json"
    if path.exists():
        return Report(**json.loads(path.read_text()))
    report = execute(scenario, {}, orphans)
    if not baseline_faults(report):
        # Another runner may be reading the same directory.
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(dataclasses.asdict(report)))
        draft.rename(path)
    return report
