"""Shunt, once installed, needs nothing of its checkout, and works with and without root.

`scripts/test install` makes the packages and runs this; `install-git` does the same for Cargo.
Each installation goes into overlays in a private mount namespace, so this machine does not change.
"""

import os
import shlex
from pathlib import Path

import pytest

from testbed.clients import number_after
from testbed.lab import PORT, REPOSITORY, SHUNT, Lab, Meter, Process, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

MADE = Path(os.environ.get("SHUNT_TEST_PACKAGES", REPOSITORY / "target/test-install"))
CAPABILITIES = "+net_raw,+net_admin,+bpf"
AS_USER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
AS_USER += [f"--inh-caps={CAPABILITIES}", f"--ambient-caps={CAPABILITIES}"]
INSTALL = {
    "deb": "dpkg --no-triggers --install shunt_*.deb",
    "tarball": "tar -xf shunt-*.tar.gz -C /usr/local --strip-components=1",
    "cargo": "cp bin/shunt /usr/local/bin",
}


class Machine:
    """The near host, with its own /usr, /etc and /var, and without the checkout or its build."""

    def __init__(self, lab: Lab, source: str) -> None:
        self.lab = lab
        made, *gone = (shlex.quote(str(it)) for it in (MADE, SHUNT.parent, REPOSITORY))
        script = f"""mkdir layers; mount -t tmpfs -o mode=755 none layers; cd layers
            mkdir home; chown 65534 home
            for it in usr etc var; do
                mkdir $it $it.work
                mount -t overlay -o lowerdir=/$it,upperdir=$PWD/$it,workdir=$PWD/$it.work none /$it
            done
            cd {made}; {INSTALL[source]}; cd /
            for it in {" ".join(gone)}; do mount -t tmpfs none "$it"; done
            echo ready; exec cat"""
        holder = lab.near.start("unshare", "--mount", "sh", "-ec", script)
        wait_until("it is installed", lambda: "ready" in holder.stdout or holder.popen.poll())
        holder.assert_running()
        self.enter: tuple[object, ...] = ("nsenter", "--mount", "--target", holder.popen.pid)
        self.enter += ("env", "PATH=/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin")

    def serve(self, *argv: object) -> Process:
        return self.lab.near.serve(*self.enter, f"HOME={self.lab.folder}/layers/home", *argv)

    def run(self, *argv: object) -> str:
        return self.lab.near.start(*self.enter, *argv).finish()


@pytest.mark.parametrize("user", [[], AS_USER], ids=["root", "user"])
@pytest.mark.parametrize("source", INSTALL)
def test_it_accelerates_sockperf(lab: Lab, source: str, user: list[str]) -> None:
    machine = Machine(lab, source)
    where = ("--tcp", "--ip", lab.near.address, "--port", PORT)
    shunt = ("shunt", "run", "--adopt", "always", "--interface", "wire0")
    machine.serve(*user, *shunt, "sockperf", "server", *where)

    # A busy machine may spend all of a short run opening the ring.
    for seconds in 1, 5, 25:
        meter = Meter(lab.near)
        report = lab.far.start("sockperf", "ping-pong", *where, "--time", seconds).finish()
        replies = number_after(r"Total Run.*ReceivedMessages=", report)
        if meter.packets() < replies:
            break

    meter.assert_packets_bypassed(2 * replies, 0.5)
    assert "sockperf" in machine.run(*user, "shunt", "stats", "--name", "sockperf")


@pytest.mark.parametrize(
    ("source", "prefix"), [("deb", "/usr"), ("tarball", "/usr/local")], ids=["deb", "tarball"]
)
def test_it_is_complete(lab: Lab, source: str, prefix: str) -> None:
    machine = Machine(lab, source)
    files = ["include/shunt_extra.h", "share/bash-completion/completions/shunt"]
    files += ["share/doc/shunt/config/systemd/nginx.conf"]

    machine.run("ls", *(f"{prefix}/{name}" for name in files))
    assert "SHUNT_SPIN" in machine.run("zcat", f"{prefix}/share/man/man1/shunt.1.gz")
    assert machine.run("shunt", "config", "--library") == f"{prefix}/lib/libshunt.so\n"
    assert "--fd_dump" in machine.run(f"{prefix}/libexec/shunt/vma_stats", "--help")


def test_the_deb_is_found_by_its_bare_name_and_leaves_nothing_behind(lab: Lab) -> None:
    machine = Machine(lab, "deb")

    assert "libshunt.so" in machine.run("LD_PRELOAD=libshunt.so", "cat", "/proc/self/maps")
    machine.run("dpkg", "--no-triggers", "--purge", "shunt")
    assert machine.run("find", lab.folder / "layers/usr", "-name", "*shunt*") == ""
