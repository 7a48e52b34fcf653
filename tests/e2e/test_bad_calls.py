"""Null pointers, impossible lengths and every flag give the kernel's result on adopted sockets."""

import sys

import pytest

from testbed.lab import PORT, PROGRAMS, Lab

pytestmark = pytest.mark.needs_shunt


@pytest.mark.parametrize("transport", ["udp", "tcp"])
def test_each_call_gives_what_the_kernel_gives(lab: Lab, transport: str) -> None:
    python = (sys.executable, "-S")
    if transport == "udp":
        lab.far.serve(*python, PROGRAMS / "udp_echo.py", PORT)
    else:
        lab.far.serve(*python, PROGRAMS / "listener.py", "tcp", PORT)
    program = (*python, PROGRAMS / "bad_calls.py", transport, lab.far.address, PORT)
    expected = lab.near.start(*program).finish()
    assert "EFAULT" in expected and "EINVAL" in expected

    found = lab.near.start(*program, "fast", shunt=True, adopt="always").finish()

    pairs = zip(found.splitlines(), expected.splitlines(), strict=True)
    wrong = [f"{ours} (the kernel: {theirs})" for ours, theirs in pairs if ours != theirs]
    assert not wrong, "\n".join(wrong)
