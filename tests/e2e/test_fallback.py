"""Where Shunt cannot work, the program runs on the kernel after one line that says why."""

import subprocess

import pytest

from testbed.lab import PORT, SHUNT, Lab, Meter
from testbed.streams import MEGABYTE, End, Tools

pytestmark = pytest.mark.needs_shunt


def complaint(lab: Lab, tools: Tools, *wrapper: object) -> str:
    """Runs a stream under `wrapper`, and returns the only line that is printed."""
    far = End(tools, lab.far, lab.far.address, "--echo")
    meter = Meter(lab.near)
    stream = (tools.stream, tools.pattern, "connect", lab.far.address, PORT, "--send", MEGABYTE)

    near = lab.near.start(*wrapper, "--", *stream, adopt="always")

    assert near.finish() == ""
    far.process.finish()
    assert far.counts() == (MEGABYTE, MEGABYTE)
    assert meter.octets() > 2 * MEGABYTE
    (line,) = near.stderr.splitlines()
    assert line.startswith("shunt")
    return line


@pytest.mark.parametrize("device", ["auto"])
def test_without_a_card_it_suggests_naming_an_interface(lab: Lab, tools: Tools) -> None:
    """By default it says nothing, because the user may want only the peers on this host."""
    line = complaint(lab, tools, "env", "SHUNT_LOCAL=off", SHUNT, "run")

    assert "--interface" in line or "SHUNT_INTERFACES" in line


@pytest.mark.parametrize("device", ["mlx5"])
def test_a_device_that_the_interface_lacks_is_named(lab: Lab, tools: Tools) -> None:
    line = complaint(lab, tools, SHUNT, "run", "--interface", "wire0", "--device", lab.device)

    assert "wire0" in line and "mlx5" in line


def test_the_library_loads_on_a_host_without_rdma_core() -> None:
    needed = subprocess.check_output(["ldd", SHUNT.with_name("libshunt.so")], text=True)

    assert "libc.so" in needed
    assert not any(name in needed for name in ("libibverbs", "libmlx5", "librdmacm"))


def test_a_missing_interface_is_named(lab: Lab, tools: Tools) -> None:
    line = complaint(lab, tools, SHUNT, "run", "--interface", "absent0", "--device", lab.device)

    assert "absent0" in line


def test_a_missing_capability_is_named(lab: Lab, tools: Tools) -> None:
    powerless = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
    shunt = (SHUNT, "run", "--interface", "wire0", "--device", lab.device)

    assert "CAP_NET_RAW" in complaint(lab, tools, *powerless, *shunt)
