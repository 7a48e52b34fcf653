"""What the kernel would have learnt from a flow's packets, it learns although they bypass it."""

import sys
import time

import pytest

from testbed.clients import receive_exactly
from testbed.flows import TCP, UDP, Flows
from testbed.lab import PORT, PROGRAMS, Lab, Meter, RoutedLab, wait_until

pytestmark = pytest.mark.needs_shunt
NEW_MAC = "02:00:00:00:00:99"


@pytest.mark.parametrize("device", ["packet", "mlx5"])
def test_a_smaller_path_mtu_is_taken_from_the_routers_first_word(routed: RoutedLab) -> None:
    routed.near.sh("ethtool -K wire0 tso off gso off > /dev/null")
    # With this, a connection that waited for a timeout would outlast the test's patience.
    routed.near.sh("ip route replace default via 10.77.0.2 rto_min 100s")
    routed.near.sh("ip route replace default via fd77::2 rto_min 100s")
    flows = Flows(routed, adopt="always", tso="off")
    flows.assert_bypassed()
    for address in routed.far.addresses.values():
        routed.router.sh(f"ip route replace {address} dev to_far mtu lock 1300")
    message = bytes(1400)

    for client in flows.clients:
        if client.type == TCP:
            client.sendall(message)
            assert receive_exactly(client, len(message)) == message

    assert {it["last_hand_back"] for it in flows.sockets() if it["protocol"] == "tcp"} == {
        "path_changed"
    }
    wait_until("long datagrams come in fragments", lambda: flows.answered(0.02, message) == 4)
    flows.discard_answers()
    flows.assert_bypassed()


@pytest.mark.parametrize("device", ["packet", "xdp"])
@pytest.mark.parametrize("cause", ["flush", "age"])
def test_a_neighbour_that_moves_silently_is_found_again(lab: Lab, cause: str) -> None:
    if cause == "age":
        for table in "arp_cache", "ndisc_cache":
            timers = "base_reachable 200 delay_probe 50 retrans 20"
            lab.near.sh(f"ip ntable change name {table} dev wire0 {timers}")
    for version, address in lab.near.addresses.items():
        mac = lab.near.sh("ip -brief link show wire0").split()[2]
        lab.far.sh(f"ip -{version} neighbour replace {address} lladdr {mac} dev wire0")
    flows = Flows(lab, [UDP], adopt="always")
    flows.assert_bypassed()

    lab.far.sh(f"ip link set wire0 address {NEW_MAC}")
    if cause == "flush":
        lab.near.sh("ip neighbour flush dev wire0")

    wait_until("both flows are answered", lambda: flows.answered(0.02) == 2)
    flows.discard_answers()
    flows.assert_bypassed()


@pytest.mark.parametrize("device", ["packet"])
def test_a_removed_address_stops_serving_and_serves_again_once_it_is_back(lab: Lab) -> None:
    flows = Flows(lab, adopt="always")
    flows.assert_bypassed()
    addresses = "10.77.0.1/24", "fd77::1/64"
    lab.near.sh("""echo 1 > /proc/sys/net/ipv4/conf/wire0/promote_secondaries
                   ip address add 10.77.0.9/24 dev wire0
                   ip address add fd77::9/64 dev wire0""")

    lab.near.sh(";".join(f"ip address del {it} dev wire0" for it in addresses))

    flows.await_hand_back()
    assert flows.answered() == 0
    lab.near.sh("ip address flush dev wire0 scope global")
    lab.near.sh(";".join(f"ip address add {it} dev wire0" for it in addresses))
    assert [it.recv(9) for it in flows.clients if it.type == TCP] == [b"?", b"?"]
    flows.assert_bypassed()


@pytest.mark.parametrize(
    ("device", "cut", "mend"),
    [
        ("xdp", "ip address del fd77::1/64 dev wire0", "ip address add fd77::1/64 dev wire0 nodad"),
        ("mlx5", "ip xfrm policy add dst fd77::2 dir out action block", "ip xfrm policy flush"),
    ],
)
def test_a_connection_that_the_kernel_cannot_take_back_is_cut_off(
    lab: Lab, cut: str, mend: str
) -> None:
    flows = Flows(lab, [TCP], [6], adopt="always")
    flows.assert_bypassed()

    lab.near.sh(cut)

    def is_silent() -> bool:
        is_answered = flows.answered()
        if is_answered:
            flows.clients[0].recv(9)
        return not is_answered

    wait_until("it is cut off", is_silent)
    assert flows.answered() == 0
    lab.near.sh(mend)
    wait_until("the kernel has taken it back", lambda: flows.sockets()[0]["last_hand_back"])
    flows.discard_answers()
    flows.assert_bypassed()


@pytest.mark.parametrize("device", ["packet"])
def test_a_listener_keeps_its_subscription_behind_a_stateful_firewall(lab: Lab) -> None:
    lab.near.nft("""table ip t { chain c {
        type filter hook input priority 0; policy drop; ct state established accept; }; }""")
    for name in "udp_timeout", "udp_timeout_stream":
        lab.near.sh(f"echo 2 > /proc/sys/net/netfilter/nf_conntrack_{name}")
    feed = lab.far.open_socket(UDP)
    feed.bind(("", PORT))
    program = (sys.executable, PROGRAMS / "puppet.py", "udp", lab.far.address, PORT)
    listener = lab.near.start(*program, shunt=True, adopt="always")
    listener.ask('["send_one", 2]')
    feed.connect(feed.recvfrom(9)[1])

    def hear(count: int) -> int:
        for number in range(count):
            feed.send(number.to_bytes(2))
        assert listener.ask(f'["echoed_numbers", {count}]') == str(list(range(count)))
        return count

    lab.near.warm_up(lambda: hear(100))
    meter, end, messages = Meter(lab.near), time.monotonic() + 3, 0
    while time.monotonic() < end:
        messages += hear(20)
    lab.near.sh("nft add rule ip t c tcp dport 23 drop")

    meter.assert_packets_bypassed(messages + hear(100), 0.99)
