"""A numbered multicast feed, while its groups keep moving between the kernel and the ring."""

import os
import subprocess
from pathlib import Path

import pytest

from testbed.lab import PROGRAMS, Lab, wait_until

SEED = int(os.environ.get("FEED_SEED", "1"))
CALM_ROUND, WILD_ROUND = 1000, int(os.environ.get("FEED_COUNT", "30000"))
FEWEST_HAND_BACKS = 4
FIREWALL = """table inet host { chain input {
    type filter hook input priority 0; policy drop
    iifname wire0 accept
    meta l4proto icmpv6 accept
}; }"""


@pytest.fixture(scope="session")
def feed(tmp_path_factory: pytest.TempPathFactory) -> Path:
    program = tmp_path_factory.mktemp("feed") / "feed"
    subprocess.run(
        ["cc", "-O2", "-Wall", "-Werror", "-o", program, PROGRAMS / "feed.c"], check=True
    )
    return program


@pytest.mark.parametrize(
    ("device", "version", "has_firewall"),
    [
        ("packet", 4, False),
        ("packet", 6, True),
        ("xdp", 6, False),
        ("model", 4, True),
        ("mlx5", 4, False),
        ("verbs", 6, False),
    ],
)
def test_nothing_is_lost_repeated_or_reordered(
    lab: Lab, feed: Path, version: int, has_firewall: bool
) -> None:
    lab.near.sh("cd /proc/sys/net; echo 300 > ipv4/igmp_max_memberships")
    lab.near.sh("echo 1000000 > /proc/sys/net/core/optmem_max")
    lab.far.sh("ip route add 239.0.0.0/8 dev wire0")
    # Behind a firewall the filter names each sender of each group, and holds some hundreds.
    arguments = (version, SEED, 5 if has_firewall else 200)
    if has_firewall:
        lab.near.nft(FIREWALL)
    reader = lab.near.start(feed, "read", *arguments, shunt=True, readopt_delay="0")

    def await_lines(count: int) -> None:
        def has_printed() -> bool:
            reader.assert_running()
            return reader.stdout.count("\n") >= count

        wait_until("the reader reports", has_printed)

    await_lines(1)
    sender = lab.far.start(feed, "send", *arguments)

    def play(count: int, is_calm: bool) -> int:
        rounds = reader.stdout.count("\n")
        sender.ask(f"{count} {int(is_calm)}")
        await_lines(rounds + 1)
        assert reader.stdout.splitlines()[-1] == "0 0 0", "lost, repeated, reordered"
        return count

    def await_bypass() -> None:
        lab.near.warm_up(lambda: play(CALM_ROUND, is_calm=True))

    await_bypass()
    # A slow machine adopts the socket again less often, so it needs more rounds for as many moves.
    hand_backs = 0
    while hand_backs < FEWEST_HAND_BACKS:
        play(WILD_ROUND, is_calm=False)
        await_bypass()
        before, hand_backs = hand_backs, reader.report()["totals"]["hand_backs"]
        assert hand_backs > before

    assert not list(lab.stats_folder.glob("shunt-unread-*"))
