"""Bans, limits and shaping hold for accelerated flows, and usual firewalls cost them nothing."""

import itertools
import time

import pytest

from testbed.clients import echo
from testbed.flows import TCP, UDP, Flows
from testbed.lab import PORT, REPOSITORY, Lab, Meter, wait_until

pytestmark = pytest.mark.needs_shunt
FIREWALLS = REPOSITORY / "tests/firewalls"
UFW = f"cd {FIREWALLS}; iptables-{{kind}}-restore < ufw.v4; ip6tables-{{kind}}-restore < ufw.v6"
FAR = {"": "10.77.0.2", "6": "fd77::2"}


def chain(hook: str, rules: str = "") -> str:
    sets = "set four { type ipv4_addr; }; set six { type ipv6_addr; }"
    base = f"chain c {{ type filter hook {hook} priority 0; {rules} }}"
    return f"nft 'table inet t {{ {sets}; {base}; }}'"


def in_both(command: str) -> str:
    """Repeats an iptables or ipset command for each family."""
    families = {"": "inet", "6": "inet6"}
    return ";".join(command.format(six=it, far=FAR[it], family=families[it]) for it in FAR)


def bans(way: str) -> dict[str, tuple[str, str, str]]:
    """For each tool: what is there before, what bans the far host, and what lifts the ban."""
    hook, field, flag, side, tc = {
        "in": ("input", "saddr", "-s", "src", "ingress"),
        "out": ("output", "daddr", "-d", "dst", "egress"),
    }[way]
    # Neighbour discovery goes on, so that a lifted ban has no aftermath.
    rule = f"{hook.upper()} ! -p icmpv6 {flag} {{far}} -j DROP"
    in_set = f"{hook.upper()} ! -p icmpv6 -m set --match-set bad{{six}} {side} -j DROP"
    in_sets = f"meta l4proto icmpv6 accept; ip {field} @four drop; ip6 {field} @six drop;"
    return {
        "nft": (
            chain(hook, in_sets),
            f"nft add element inet t four {{ {FAR['']} }};"
            f"nft add element inet t six {{ {FAR['6']} }}",
            "nft flush ruleset",
        ),
        "iptables": ("", in_both(f"ip{{six}}tables-nft -I {rule}"), "nft flush ruleset"),
        "legacy": (
            "",
            in_both(f"ip{{six}}tables-legacy -I {rule}"),
            in_both("ip{six}tables-legacy -F"),
        ),
        "ipset": (
            in_both(
                "ipset create bad{six} hash:ip family {family}; ip{six}tables-nft -I " + in_set
            ),
            in_both("ipset add bad{six} {far}"),
            "ipset flush",
        ),
        "tc": (
            "tc qdisc add dev wire0 clsact",
            f"tc filter add dev wire0 {tc} bpf da bytecode '1,6 0 0 2'",
            "tc qdisc del dev wire0 clsact",
        ),
    }


def spread(*cases: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The policy is judged above the devices, so each case takes one device in turn."""
    devices = itertools.cycle(["packet", "mlx5", "xdp"])
    return [(next(devices), *case) for case in cases]


@pytest.mark.parametrize(
    ("device", "way", "tool"), spread(*((way, tool) for way in ("in", "out") for tool in bans(way)))
)
def test_a_ban_holds_until_it_is_lifted(lab: Lab, way: str, tool: str) -> None:
    before, ban, lift = bans(way)[tool]
    lab.near.sh(before)
    flows = Flows(lab, adopt="always")
    flows.assert_bypassed()

    lab.near.sh(ban)

    def is_named() -> bool:
        return all(it["host_rule"] for it in flows.sockets())

    wait_until("each socket names the rule", is_named)
    flows.await_hand_back()
    assert flows.answered() == 0
    lab.near.sh(lift)
    assert [it.recv(9) for it in flows.clients if it.type == TCP] == [b"?", b"?"]
    flows.assert_bypassed()


@pytest.mark.parametrize(
    ("device", "command", "named"),
    spread(
        (chain("input", f"th dport {PORT} limit rate over 1000000/second drop;"), "limit"),
        (chain("output", "quota over 100000 mbytes drop;"), "quota"),
        ("tc qdisc add dev wire0 root tbf rate 10gbit burst 1m latency 50ms", "tbf"),
    ),
    ids=["limit", "quota", "shaping"],
)
def test_a_flow_that_can_reach_a_limit_is_left_to_it(lab: Lab, command: str, named: str) -> None:
    flows = Flows(lab)
    flows.assert_bypassed()

    lab.near.sh(command)

    def is_named() -> bool:
        echo(flows.clients, 10)
        return all(named in (it["host_rule"] or "") for it in flows.sockets())

    wait_until("each socket names the rule", is_named)
    meter = Meter(lab.near)
    echo(flows.clients, 100)
    assert meter.packets() >= 6 * 100, "one way for UDP, and both for TCP"
    assert {it["reason"] for it in flows.sockets() if it["protocol"] == "tcp"} == {"host_policy"}


@pytest.mark.parametrize(
    ("device", "setting", "kind"),
    [("packet", "skip_policy", TCP), ("xdp", "udp_skip_firewall", UDP)],
)
def test_an_owner_may_skip_the_policy(lab: Lab, setting: str, kind: int) -> None:
    flows = Flows(lab, [kind], (4, 6), **{setting: "1"})
    flows.assert_bypassed()

    lab.near.sh(chain("input", f"th dport {PORT} limit rate over 1/hour drop;"))
    time.sleep(0.3)

    flows.assert_bypassed()


@pytest.mark.parametrize(
    ("device", "command"),
    spread(
        (UFW.format(kind="nft"),),
        (UFW.format(kind="legacy"),),
        (f"nft -f {FIREWALLS}/firewalld.nft",),
        (f"iptables-nft-restore < {FIREWALLS}/docker.v4",),
    ),
    ids=["ufw", "ufw-legacy", "firewalld", "docker"],
)
def test_the_usual_firewalls_and_unrelated_changes_cost_nothing(lab: Lab, command: str) -> None:
    lab.near.sh(command)
    flows = Flows(lab)
    flows.assert_bypassed()
    meter = Meter(lab.near)

    lab.near.sh("""iptables-nft -I INPUT -p tcp --dport 23 -m limit --limit 1/s -j DROP
                   ip route add blackhole 192.0.2.0/24
                   ip link add spare0 type veth""")

    end, messages = time.monotonic() + 0.3, 0
    while time.monotonic() < end:
        messages += echo(flows.clients, 100)
    meter.assert_packets_bypassed(messages, 0.95)


STATEFUL = chain(
    "input",
    "policy drop; meta l4proto icmpv6 accept; ct state established accept;"
    "ip saddr @four drop; ip6 saddr @six drop; meta l4proto udp accept; tcp flags syn accept;",
)
BAN_NEW = bans("in")["nft"][1]


@pytest.mark.parametrize("device", ["packet"])
def test_traffic_keeps_its_tracking_entries_and_deleting_them_ends_it(lab: Lab) -> None:
    timeouts = "tcp_timeout_established udp_timeout udp_timeout_stream".split()
    lab.near.sh(STATEFUL)
    lab.near.sh(";".join(f"echo 2 > /proc/sys/net/netfilter/nf_conntrack_{it}" for it in timeouts))
    flows = Flows(lab, adopt="always")
    flows.assert_bypassed()
    lab.near.sh(BAN_NEW)
    meter, end, messages = Meter(lab.near), time.monotonic() + 3, 0

    while time.monotonic() < end:
        messages += echo(flows.clients, 5)
        time.sleep(0.01)
    meter.assert_packets_bypassed(messages, 0.95)

    # An acknowledgement that is still due would make a new entry, as it does without Shunt.
    time.sleep(0.3)
    lab.near.sh("conntrack -F 2> /dev/null")
    wait_until("all are blocked", lambda: not any(it["accelerated"] for it in flows.sockets()))
    flows.await_hand_back()
    assert flows.answered() == 0


@pytest.mark.parametrize("device", ["packet"])
def test_strict_reverse_path_filtering_drops_a_source_without_a_route(lab: Lab) -> None:
    flows = Flows(lab, [UDP], [4])
    flows.assert_bypassed()
    lab.far.sh("ip address add 10.99.0.1/32 dev lo")
    stranger = lab.far.open_socket(UDP)
    stranger.bind(("10.99.0.1", 0))

    lab.near.sh("echo 1 > /proc/sys/net/ipv4/conf/all/rp_filter")

    def is_filtered() -> int:
        meter = Meter(lab.near)
        stranger.sendto(b"x", (lab.near.address, PORT))
        return meter.read()["TcpExtIPReversePathFilter"]

    wait_until("the kernel filters the stranger", is_filtered)
    flows.assert_bypassed()


@pytest.mark.parametrize("device", ["packet", "mlx5"])
def test_ss_kills_a_connection_at_both_ends(lab: Lab) -> None:
    flows = Flows(lab, [TCP], adopt="always")
    flows.assert_bypassed()

    lab.near.sh(f"ss -K state established sport = {PORT}")

    for client in flows.clients:
        with pytest.raises(ConnectionResetError):
            client.recv(1)
    wait_until("it is told", lambda: flows.server.stdout.count("ECONNABORTED") == 2)
