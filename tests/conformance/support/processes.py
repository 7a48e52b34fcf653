"""Running and watching other processes."""

import os
import subprocess


def run(command: str) -> None:
    subprocess.run(command.split(), env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}, check=True)


def stat_fields(entry: int | str) -> list[str]:
    """The fields of /proc/ENTRY/stat after the name: the state, the parent, and so on."""
    with open(f"/proc/{entry}/stat", errors="replace") as stat:
        return stat.read().rpartition(")")[2].split()


def reap(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def gone(pid: int) -> bool:
    try:
        return stat_fields(pid)[0] in "ZX"
    except OSError:
        return True
