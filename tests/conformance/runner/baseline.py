"""The run on the kernel, which several wrappers can be compared with."""

import dataclasses
import fcntl
import json
from pathlib import Path

from runner.execution import Report, Scenario, execute
from runner.orphans import Orphans
from runner.verdict import baseline_faults


def on_kernel(scenario: Scenario, kept_in: Path | None, orphans: Orphans) -> Report:
    """Plays the scenario without a wrapper, unless `kept_in` has a sound report of that."""
    if kept_in is None:
        return execute(scenario, {}, orphans)
    with open(kept_in / f"{scenario}{'.local' * scenario.is_local}.json", "a+") as file:
        # If another runner is playing this scenario, its report will do.
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if kept := file.read():
            return Report(**json.loads(kept))
        report = execute(scenario, {}, orphans)
        if not baseline_faults(report):
            file.write(json.dumps(dataclasses.asdict(report)))
        return report
