"""Shunt's descriptors stay out of the program's way, and its log out of the program's files."""

import os
import sys
from pathlib import Path

import pytest

from testbed.lab import PORT, PROGRAMS, Lab, Meter, Process

PYTHON = (sys.executable, "-S")
# Standard input, output and error, and the connection.
IN_USE = 4
# What differs between devices is only how many descriptors Shunt has.
on_one_device = pytest.mark.parametrize("device", ["packet"])


def start(lab: Lab, **settings: str) -> Process:
    lab.far.serve(*PYTHON, PROGRAMS / "listener.py", "tcp", PORT)
    program = (*PYTHON, PROGRAMS / "claimant.py", lab.far.address, PORT)
    return lab.near.start(*program, shunt=True, **settings)


def connect(lab: Lab, program: Process) -> None:
    program.ask("connect()")
    lab.near.warm_up(lambda: int(program.ask("talk()")))


def assert_accelerated(lab: Lab, program: Process) -> None:
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(int(program.ask("talk()")), 0.9)


@pytest.mark.on_cards_too
def test_no_descriptor_counts_against_a_limit_that_has_room_above(lab: Lab) -> None:
    program = start(lab)
    program.ask("limit(1024, 4096)")
    assert program.ask("limits_seen_during(lambda: (connect(), talk()))") == "{1024}"
    lab.near.warm_up(lambda: int(program.ask("talk()")))

    assert int(program.ask("available()")) == 1024 - IN_USE
    assert_accelerated(lab, program)


def test_descriptors_follow_the_limit(lab: Lab) -> None:
    program = start(lab)
    program.ask("limit(4096, 4096)")
    connect(lab, program)
    assert int(program.ask("available(below=1024)")) == 1024 - IN_USE

    for soft in 2500, 100, 3500:
        program.ask(f"limit({soft}, 4096)")
        assert int(program.ask("available()")) == soft - IN_USE
        assert_accelerated(lab, program)


@pytest.mark.parametrize("limits", ["256, 256", "1024, 4096"])
def test_no_call_reaches_one_of_them(lab: Lab, limits: str) -> None:
    program = start(lab)
    program.ask(f"limit({limits})")
    connect(lab, program)

    assert program.ask(f"use_closed(range({IN_USE}, 2100))") == "{'EBADF'}"
    assert_accelerated(lab, program)


@on_one_device
@pytest.mark.parametrize("limits", ["4096, 4096", "4096, 8192"])
def test_select_looks_no_further_than_the_programs_own_table(lab: Lab, limits: str) -> None:
    program = start(lab)
    program.ask(f"limit({limits})")
    connect(lab, program)

    for fd in "1", "connection.fileno()":
        assert program.ask(f"select_carelessly({fd})") == "(1, True)"
    assert program.ask("in_new_program('select_carelessly(1) == (1, True)')") == "0"
    assert program.ask("select_high(1500), select_high(3000)") == "(1, 1)"


@on_one_device
@pytest.mark.needs_shunt
def test_a_dummy_send_on_an_untracked_socket_sends_nothing(lab: Lab) -> None:
    assert start(lab).ask("send_dummy_unseen()") == "b'real'"


@on_one_device
@pytest.mark.needs_shunt
@pytest.mark.parametrize(
    ("how", "flags", "is_log"),
    [
        ("open", os.O_WRONLY | os.O_APPEND, False),
        ("dup2", os.O_RDWR, False),
        ("dup2", os.O_WRONLY | os.O_APPEND, True),
        ("freopen", 0, True),
    ],
)
def test_log_lines_follow_standard_error_only_to_a_log(
    lab: Lab, how: str, flags: int, is_log: bool
) -> None:
    program, path = start(lab, log_level="debug"), lab.write("file", "")
    connect(lab, program)
    original = os.readlink(f"/proc/{program.popen.pid}/fd/2")

    program.ask(f"replace_standard_error({how!r}, {str(path)!r}, {flags})")
    program.ask("provoke_log_line()")

    assert "handed back" in path.read_text() if is_log else path.read_text() == ""
    for pid in lab.near.namespace.pids():
        assert original not in [os.path.realpath(fd) for fd in Path(f"/proc/{pid}/fd").iterdir()]
