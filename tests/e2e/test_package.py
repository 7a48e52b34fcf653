"""What scripts/package makes works from wherever it is unpacked, also without root."""

import subprocess
from pathlib import Path

import pytest

from clients import number_after
from lab import HERE, PORT, SHUNT, Lab, Meter

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

CAPABILITIES = "+net_raw,+net_admin,+bpf"
AS_USER = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
AS_USER += [f"--inh-caps={CAPABILITIES}", f"--ambient-caps={CAPABILITIES}"]


@pytest.fixture(scope="module")
def packages(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("packages")
    script = HERE.parents[1] / "scripts/package"
    subprocess.run([script, "--from", SHUNT.parent, "--output", folder], check=True)
    return folder


@pytest.mark.parametrize(
    ("unpack", "user"),
    [
        ("dpkg-deb --extract {}/*.deb . && mv usr/* .", []),
        ("tar --extract --strip-components=1 --file {}/*.tar.gz", AS_USER),
    ],
    ids=["deb_as_root", "tarball_as_user"],
)
def test_it_accelerates_sockperf(lab: Lab, packages: Path, unpack: str, user: list[str]) -> None:
    lab.near.sh(f"cd {lab.folder}; {unpack.format(packages)}")
    headers = [f"include/{path.name}" for path in (HERE.parents[1] / "preload").rglob("*.h")]
    for pattern in *headers, "share/man/man1/shunt.1.gz", "share/bash-completion/*/shunt":
        assert list(lab.folder.glob(pattern)), pattern
    where = ("--tcp", "--ip", lab.near.address, "--port", PORT)
    shunt = (lab.folder / "bin/shunt", "run", "--adopt", "always", "--interface", "wire0")
    server = lab.near.serve(*user, *shunt, "sockperf", "server", *where)

    # A busy machine may spend all of a short run opening the ring.
    for seconds in 1, 5, 25:
        meter = Meter(lab.near)
        report = lab.far.start("sockperf", "ping-pong", *where, "--time", seconds).finish()
        replies = number_after(r"Total Run.*ReceivedMessages=", report)
        if meter.packets() < replies:
            break

    meter.assert_packets_bypassed(2 * replies, 0.5)
    vma_stats = lab.folder / "libexec/shunt/vma_stats"
    assert "sockperf" in lab.near.start(*user, vma_stats, "-p", server.popen.pid, "-c", 1).finish()
