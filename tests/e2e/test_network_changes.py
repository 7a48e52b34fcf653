"""The network changes in mid-transfer. Each change also makes the old way of sending fail."""

from collections.abc import Callable

import pytest

from testbed.lab import Host, RoutedLab, set_gateway, wait_for_link
from testbed.streams import MEGABYTE, End, Tools, finish

NEW_MAC = "02:00:00:00:00:99"


def refuse_the_old_gateway(lab: RoutedLab) -> None:
    lab.router.nft("""
        table inet old {
            chain forward { type filter hook forward priority 0; iifname to_near drop; }
        }""")


def another_gateway(lab: RoutedLab) -> None:
    lab.router.sh("""echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore
                     ip link add second link to_near up type macvlan
                     ip address add 10.77.0.3/24 dev second metric 999
                     ip address add fd77::3/64 dev second metric 999 nodad""")
    set_gateway(lab.near, "10.77.0.3", "fd77::3")
    refuse_the_old_gateway(lab)


def announce_new_mac(host: Host, name: str) -> None:
    host.sh(f"""cd /proc/sys/net
                echo 1 | tee ipv4/conf/{name}/arp_notify ipv6/conf/{name}/ndisc_notify
                ip link set {name} address {NEW_MAC}""")


def gateway_mac(lab: RoutedLab) -> None:
    announce_new_mac(lab.router, "to_near")


def own_mac(lab: RoutedLab) -> None:
    announce_new_mac(lab.near, "wire0")


def local_mtu(lab: RoutedLab) -> None:
    lab.near.sh("ip link set wire0 mtu 1300")
    lab.router.sh("ip link set to_near mtu 1300")


def path_mtu(lab: RoutedLab) -> None:
    lab.router.sh("ip link set to_far mtu 1300")
    lab.far.sh("ip link set wire0 mtu 1300")


def link_flap(lab: RoutedLab) -> None:
    lab.near.sh("""echo 1 > /proc/sys/net/ipv6/conf/wire0/keep_addr_on_down
                   ip link set wire0 down
                   sleep 0.1
                   ip link set wire0 up""")
    wait_for_link(lab.near, "wire0")
    set_gateway(lab.near, "10.77.0.2", "fd77::2")


def start_stream(lab: RoutedLab, tools: Tools, version: int) -> tuple[End, End]:
    lab.router.sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
    far = End(tools, lab.far, lab.far.addresses[version])
    near = End(tools, lab.near, lab.far.addresses[version], shunt=True, adopt="always")
    near.assert_settles_on_the_fast_path()
    return near, far


@pytest.mark.parametrize("version", [4, 6])
@pytest.mark.parametrize(
    "change", [another_gateway, gateway_mac, own_mac, local_mtu, path_mtu, link_flap]
)
def test_the_stream_survives_and_is_accelerated_again(
    routed: RoutedLab, tools: Tools, change: Callable[[RoutedLab], None], version: int
) -> None:
    near, far = start_stream(routed, tools, version)

    change(routed)

    # More than the buffers hold, so that this is traffic from after the change.
    near.carry(16 * MEGABYTE)
    near.assert_settles_on_the_fast_path()
    finish(near, far)


def test_a_gateway_that_changes_its_mac_silently_is_found_again(
    routed: RoutedLab, tools: Tools
) -> None:
    timers = "base_reachable 200 delay_probe 100 retrans 50"
    routed.near.sh(f"ip ntable change name ndisc_cache dev wire0 {timers}")
    near, far = start_stream(routed, tools, 6)

    routed.router.sh(f"ip link set to_near address {NEW_MAC}")

    near.carry(16 * MEGABYTE)
    near.assert_settles_on_the_fast_path()
    finish(near, far)


def test_an_adopted_stream_keeps_the_ttl_of_its_route(routed: RoutedLab, tools: Tools) -> None:
    routed.near.sh("ip route replace default via 10.77.0.2 hoplimit 99")
    routed.router.nft("""
        table ip ttls {
            chain others {
                type filter hook prerouting priority 0
                iifname to_near ip protocol tcp ip ttl != 99 drop
            }
        }""")

    finish(*start_stream(routed, tools, 4))


def test_the_route_moves_to_an_interface_that_shunt_was_not_given(
    routed: RoutedLab, tools: Tools
) -> None:
    near, far = start_stream(routed, tools, 4)

    routed.join(79, (routed.near, "wire1"), (routed.router, "to_near1"))
    routed.near.sh("echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter")
    set_gateway(routed.near, "10.79.0.2")
    routed.router.sh(f"ip route add {routed.near.address} via 10.79.0.1")
    refuse_the_old_gateway(routed)

    near.carry(16 * MEGABYTE)
    finish(near, far)
