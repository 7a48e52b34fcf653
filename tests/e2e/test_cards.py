"""Programs on the real rdma-core, with the stand-in as the card: finding it, and its features."""

import socket
import struct

import pytest

from testbed.cards import Card, Puppet
from testbed.lab import PORT, SHUNT, WITH_MODEL, Lab, Meter, wait_until
from testbed.streams import MEGABYTE, End, Tools, finish

SO_TIMESTAMPING, SO_MAX_PACING_RATE = 37, 47
RX_HARDWARE, RX_SOFTWARE, REPORT_SOFTWARE, REPORT_HARDWARE = 4, 8, 16, 64

pytestmark = pytest.mark.needs_shunt
on_both = pytest.mark.parametrize("device", ["mlx5", "verbs"])
either_transport = pytest.mark.parametrize("transport", ["udp", "tcp"])


@pytest.mark.parametrize("device", ["mlx5"])
@pytest.mark.parametrize("launcher", ["shunt_run", "ld_preload"])
def test_a_connectx_needs_no_setting(lab: Lab, launcher: str) -> None:
    launch: tuple[object, ...] = (*WITH_MODEL, "--", SHUNT, "run", "--")
    if launcher == "ld_preload":
        launch = ("env", f"LD_PRELOAD={SHUNT.with_name('libshunt.so')}", *WITH_MODEL, "--")
    server = lab.near.serve(*launch, "redis-server", "--port", PORT, "--protected-mode", "no")
    client = lab.far.connect(lab.near)

    def is_bypassed() -> bool:
        meter = Meter(lab.near)
        for _ in range(100):
            client.sendall(b"PING\r\n")
            assert client.recv(100) == b"+PONG\r\n"
        return meter.packets() == 0

    wait_until("the kernel no longer carries the requests", is_bypassed)
    assert [ring["device"] for ring in server.report()["rings"]] == ["mlx5"]
    assert server.stderr == ""


@on_both
def test_rdma_cores_descriptors_stay_out_of_the_programs_way(lab: Lab) -> None:
    puppet = Puppet(lab, "tcp")
    puppet.settle()

    assert puppet.call("open_files", 8) == list(range(4, 12))
    puppet.call("claim_high_numbers")

    assert puppet.is_bypassed()
    puppet.process.finish()
    assert (puppet.card.total("rules"), len(puppet.card.opens())) == (0, 1)


@on_both
@pytest.mark.parametrize(
    ("settings", "card_cuts"),
    [({}, True), ({"tso": "0"}, False), ({"test_card": "max_tso=0"}, False)],
    ids=["default", "turned_off", "card_cannot"],
)
def test_segmentation(lab: Lab, tools: Tools, settings: dict[str, str], card_cuts: bool) -> None:
    meter = Meter(lab.near)
    far = End(tools, lab.far, lab.far.address, "--quiet")
    role = ("--send", 16 * MEGABYTE)
    near = End(tools, lab.near, lab.far.address, *role, shunt=True, adopt="always", **settings)

    assert finish(near, far) == 16 * MEGABYTE

    (figures,) = Card(near.process).opens()
    # After a close, the kernel sends what is still in the send buffer.
    meter.assert_bytes_bypassed(16 * MEGABYTE, 0.5)
    assert figures["violations"] == 0
    assert (figures["lso_wqes"] > 0) == card_cuts
    assert (figures["frames_sent"] > 4 * figures["wqes"]) == card_cuts


@on_both
@either_transport
def test_each_form_of_a_rate_reaches_the_card_when_it_changes(lab: Lab, transport: str) -> None:
    puppet = Puppet(lab, transport)
    puppet.settle()

    def limits() -> list[tuple[int, ...]]:
        names = "rate", "burst", "typical_packet"
        held = (figures for figures in puppet.card.opens() if figures["qps"] and figures["rate"])
        return [tuple(figures[name] for name in names) for figures in held]

    def await_limits(*wanted: tuple[int, ...]) -> None:
        wait_until(f"the card's limits are {wanted}", lambda: limits() == list(wanted))

    # The kernel's forms are in bytes a second; libvma's and the card's in kilobits.
    forms = [
        (struct.pack("I", 12_500_000), (100_000, 0, 0)),
        (struct.pack("Q", 5_000_000_000), (40_000_000, 0, 0)),
        (struct.pack("IIHxx", 300_000, 6000, 1500), (300_000, 6000, 1500)),
    ]
    for changes, (value, limit) in enumerate(forms, 1):
        for _ in range(3):
            puppet.call("set_option", SO_MAX_PACING_RATE, value.hex())
            puppet.settle()
        await_limits(limit)
        assert puppet.card.total("rate_changes") == changes
        assert puppet.call("get_option", SO_MAX_PACING_RATE) == limit[0] * 125

    assert puppet.process.sockets()[0]["hand_backs"] == (transport == "tcp")

    def sent() -> int:
        return sum(figures["frames_sent"] for figures in puppet.card.opens() if figures["rate"])

    before = sent()
    puppet.call("echo", 200)
    wait_until("the paced queue has sent them", lambda: sent() >= before + 200)

    puppet.call("set_option", SO_MAX_PACING_RATE, struct.pack("i", -1).hex())
    puppet.settle()
    await_limits()


@pytest.mark.parametrize("device", ["mlx5", "packet"])
@either_transport
def test_the_kernel_paces_where_the_device_cannot(lab: Lab, transport: str) -> None:
    puppet = Puppet(lab, transport, test_card="pacing=0")
    puppet.settle()

    puppet.call("set_option", SO_MAX_PACING_RATE, struct.pack("IIHxx", 100_000, 0, 0).hex())

    meter = Meter(lab.near)
    puppet.call("echo", 200)
    assert meter.read()["UdpOutDatagrams" if transport == "udp" else "TcpOutSegs"] >= 200
    assert puppet.call("get_option", SO_MAX_PACING_RATE) == 12_500_000
    if transport == "tcp":
        # The reason is `socket_option` until Shunt has tried to adopt the connection again.
        def gives_the_reason() -> bool:
            puppet.call("echo", 10)
            return [it["reason"] for it in puppet.process.sockets()] == ["pacing"]

        wait_until("stats say that the device cannot pace", gives_the_reason)

    puppet.call("set_option", SO_MAX_PACING_RATE, struct.pack("i", -1).hex())
    puppet.settle()


@pytest.mark.parametrize(
    ("device", "card", "has_clock"),
    [
        ("mlx5", "", True),
        ("mlx5", "clock=0", False),
        ("verbs", "", True),
        ("verbs", "clock=0", False),
    ],
)
def test_a_datagram_carries_the_cards_time(lab: Lab, card: str, has_clock: bool) -> None:
    puppet = Puppet(lab, "udp", test_card=card)
    flags = RX_HARDWARE | RX_SOFTWARE | REPORT_SOFTWARE | REPORT_HARDWARE
    puppet.call("set_option", SO_TIMESTAMPING, struct.pack("i", flags).hex())
    puppet.settle()
    meter = Meter(lab.near)

    before, software, hardware, after = puppet.call("time_an_echo")

    assert meter.packets() == 0
    assert before <= software <= after
    # Both timestamps must come from the card's clock. One taken when Shunt polls would be later.
    assert not has_clock or abs(software - hardware) < 5000
    # The model's clock keeps the system's time.
    assert before <= hardware <= after if has_clock else hardware == 0


@on_both
@pytest.mark.parametrize("rules", ["", "ct state invalid counter"], ids=["plain", "tracked"])
def test_a_card_that_takes_first_fragments_loses_no_datagram(lab: Lab, rules: str) -> None:
    puppet = Puppet(lab, "udp", test_card="first_fragments")
    # A real card would keep first fragments from the kernel. The stand-in does not, so nft does.
    lab.near.nft(f"""
        table netdev card {{ chain takes {{
            type filter hook ingress device wire0 priority 0; ip frag-off & 0x3fff == 0x2000 drop
        }}; }}
        table ip host {{ chain input {{ type filter hook input priority 0; {rules}
        }}; }}""")
    puppet.settle()

    for size in 1473, 2000:
        puppet.call("echo_long", size)

    assert puppet.is_bypassed()


def receive_in_place_of_the_server(lab: Lab, puppet: Puppet) -> socket.socket:
    puppet.server.popen.kill()
    puppet.server.popen.wait()
    receiver = lab.far.open_socket(socket.SOCK_DGRAM)
    receiver.bind((lab.far.address, PORT))
    return receiver


@on_both
@pytest.mark.parametrize("ending", ["send_and_close", "send_and_exit"])
def test_a_paced_backlog_outlives_its_socket(lab: Lab, ending: str) -> None:
    puppet = Puppet(lab, "udp")
    puppet.call("set_option", SO_MAX_PACING_RATE, struct.pack("I", 10_000).hex())
    puppet.settle()
    receiver, meter = receive_in_place_of_the_server(lab, puppet), Meter(lab.near)
    # Pacing spreads these over more than a second. The last ones are short enough to go inline.
    sizes = [*range(1000, 1010), *range(30, 50)]

    puppet.call(ending, sizes)
    if ending == "send_and_exit":
        puppet.process.finish()

    assert [len(receiver.recv(9999)) for _ in sizes] == sizes
    assert meter.packets() == 0
    if ending == "send_and_close":
        wait_until("the paced ring closes", lambda: puppet.card.total("qps") == 1)


@on_both
def test_the_kernels_datagrams_wait_for_the_cards(lab: Lab) -> None:
    puppet = Puppet(lab, "udp")
    puppet.settle()
    receiver = receive_in_place_of_the_server(lab, puppet)
    # The kernel sends the datagrams that exceed the MTU.
    sizes = [10, 4000, 11, 1400, 3000, 12, 1473, 1300, 13] * 3

    puppet.call("send_and_close", sizes)

    assert [len(receiver.recv(9999)) for _ in sizes] == sizes


@on_both
@either_transport
def test_dummy_sends_put_nothing_on_the_wire(lab: Lab, transport: str) -> None:
    capture = lab.folder / "sent.pcap"
    puppet = Puppet(lab, transport, test_card=f"capture={capture}")
    puppet.settle()

    assert puppet.call("send_dummies", 1000) == [5] * 1000

    # If a dummy had reached the server, its echo would be the wrong answer here.
    assert puppet.is_bypassed()
    assert [it["dummy_sends"] for it in puppet.process.sockets()] == [1000]
    puppet.process.finish()
    (figures,) = puppet.card.opens()
    assert figures["frames_sent"] >= 20 and b"dummy" not in capture.read_bytes()
    # Only mlx5 has a NOP to take to the card. A full queue skips some.
    assert (figures["wqes"] > figures["frames_sent"] + 100) == (lab.device == "mlx5")


@pytest.mark.parametrize("device", ["packet"])
def test_a_socket_on_the_kernel_sends_no_dummy_either(lab: Lab) -> None:
    puppet = Puppet(lab, "tcp")
    puppet.call("set_option", SO_MAX_PACING_RATE, struct.pack("i", 10**8).hex())
    assert not puppet.is_bypassed()

    assert puppet.call("send_dummies", 1) == [5] and puppet.call("send_dummy_batch") == 1

    puppet.call("echo", 1)
    assert [it["dummy_sends"] for it in puppet.process.sockets()] == [2]
