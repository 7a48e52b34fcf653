"""Odd and broken packets get the kernel's treatment, and those that Shunt drops are counted.

Each test runs its cases on the kernel first, and then expects the same under Shunt.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from testbed.forgery import (
    ACK,
    DESTINATION,
    FIN,
    FRAGMENT,
    HOP_BY_HOP,
    NEAR,
    ROUTING,
    RST,
    SYN,
    URG,
    Conversation,
    Flaws,
    Forger,
)
from testbed.lab import PORT, PROGRAMS, Lab, Meter, Process, wait_until

pytestmark = [
    pytest.mark.needs_shunt,
    pytest.mark.parametrize("device", ["packet", "mlx5"]),
    pytest.mark.parametrize("version", [4, 6]),
]

MALFORMED, CHECKSUM, MARTIAN = "drops_malformed", "drops_checksum", "drops_martian"
REFUSED = "drops_refused"
PADDING = bytes([1, 4, 0, 0, 0, 0])
FAR_AWAY = 1 << 30

# Each case has the counter that rises if it reaches Shunt and is dropped.
Cases = dict[str, tuple[Flaws, str | None]]


def options(*values: int) -> Flaws:
    return Flaws(ip_options=bytes(values).ljust(-(-len(values) // 4) * 4, b"\0"))


def extension(kind: int, *values: int) -> Flaws:
    return Flaws(extensions=((kind, bytes(values)),))


ANY_PACKET: Cases = {
    "sound": (Flaws(), None),
    "padded": (Flaws(padding=30), None),
    "no hops left": (Flaws(hop_limit=0), None),
    "with a priority tag": (Flaws(vlan=0xA000), None),
    "on another VLAN": (Flaws(vlan=5), None),
    "for another host": (Flaws(mac=bytes([2, 0, 0, 0, 0, 7])), None),
    "cut in the payload": (Flaws(cut=1), MALFORMED),
    "cut in the IP header": (Flaws(cut=25), MALFORMED),
    "shorter than it says": (Flaws(ip_length=100), MALFORMED),
    "wrong checksum": (Flaws(checksum=1), CHECKSUM),
}
IP: dict[int, Cases] = {
    4: {
        "wrong header checksum": (Flaws(ip_checksum=1), CHECKSUM),
        "padding options": (options(1, 1, 1, 0), None),
        "unknown option": (options(30, 4, 0, 0), None),
        "router alert": (options(148, 4, 0, 0), None),
        "record route": (options(7, 7, 4, 0, 0, 0, 0), None),
        "timestamp": (options(68, 8, 5, 0, 0, 0, 0, 0), None),
        "option of no length": (options(30, 0), MALFORMED),
        "option past the header": (options(30, 9), MALFORMED),
        "record route with a bad pointer": (options(7, 7, 1, 0, 0, 0, 0), MALFORMED),
    },
    6: {
        "hop-by-hop padding": (extension(HOP_BY_HOP, *PADDING), None),
        "option to skip": (extension(DESTINATION, 0x1E, 4, 0, 0, 0, 0), None),
        "finished route": (extension(ROUTING, 0, 0, 0, 0, 0, 0), None),
        "option to obey": (extension(DESTINATION, 0x5E, 4, 0, 0, 0, 0), MALFORMED),
        "option past the header": (extension(DESTINATION, 0x1E, 9, 0, 0, 0, 0), MALFORMED),
        "data in the padding": (extension(HOP_BY_HOP, 1, 4, 0, 0, 0, 1), MALFORMED),
        "unfinished route": (extension(ROUTING, 0, 1, 0, 0, 0, 0), MALFORMED),
        "late hop-by-hop": (
            Flaws(extensions=((DESTINATION, PADDING), (HOP_BY_HOP, PADDING))),
            MALFORMED,
        ),
    },
}
SOURCES = {
    4: ["0.0.0.0", "0.1.2.3", "127.0.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255", NEAR[4]],
    6: ["::", "::1", "ff02::1", "fe80::9", NEAR[6]],
}
DATAGRAMS: Cases = {
    "no checksum": (Flaws(no_checksum=True), CHECKSUM),
    "longer than its packet": (Flaws(udp_length=1), MALFORMED),
    "shorter than its packet": (Flaws(udp_length=-1), None),
    "shorter than its header": (Flaws(udp_length=-4), MALFORMED),
}
SEGMENTS: Cases = {
    "no checksum": (Flaws(no_checksum=True), CHECKSUM),
    "short header": (Flaws(data_offset=-1), REFUSED),
    "header past the end": (Flaws(data_offset=9), REFUSED),
    "broken TCP option": (Flaws(tcp_options=bytes([8, 0, 0, 0])), None),
    "MD5 signature": (Flaws(tcp_options=bytes([1, 1, 19, 18]) + bytes(16)), REFUSED),
    "no flags": (Flaws(flags=0), REFUSED),
    "data beyond the window": (Flaws(seq=FAR_AWAY), REFUSED),
    "old data": (Flaws(seq=-1000), REFUSED),
    "reset beyond the window": (Flaws(flags=RST, seq=FAR_AWAY, empty=True), REFUSED),
    "reset before the window": (Flaws(flags=RST, seq=-1000, empty=True), REFUSED),
    "reset inside the window": (Flaws(flags=RST, seq=100, empty=True), REFUSED),
    "exact reset": (Flaws(flags=RST, empty=True), None),
    "SYN inside the window": (Flaws(flags=SYN, empty=True), REFUSED),
    "SYN beyond the window": (Flaws(flags=SYN | ACK, seq=FAR_AWAY, empty=True), REFUSED),
    "FIN beyond the window": (Flaws(flags=FIN | ACK, seq=FAR_AWAY, empty=True), REFUSED),
    "ACK beyond the window": (Flaws(seq=FAR_AWAY, empty=True), REFUSED),
    "ACK of unsent data": (Flaws(ack=1000), REFUSED),
    "ancient ACK": (Flaws(ack=-FAR_AWAY), REFUSED),
    "urgent byte": (Flaws(flags=URG | ACK, urgent=2), None),
    "urgent flag alone": (Flaws(flags=URG | ACK), None),
    "urgent beyond the window": (Flaws(flags=URG | ACK, urgent=2, seq=FAR_AWAY), REFUSED),
}


class Listener:
    """programs/listener.py on `near`."""

    def __init__(self, lab: Lab, transport: str, shunt: bool) -> None:
        self.host, self.shunt = lab.near, shunt
        argv = (sys.executable, "-S", PROGRAMS / "listener.py", transport, PORT)
        self.process: Process = lab.near.serve(*argv, shunt=shunt, adopt="always")

    def lines(self) -> list[str]:
        self.process.assert_running()
        return self.process.stdout.splitlines()

    def drops(self) -> Counter[str]:
        report = self.process.report() if self.shunt else {"totals": {}, "rings": []}
        records = [report["totals"], *report["rings"]]
        return Counter({k: n for it in records for k, n in it.items() if k.startswith("drops_")})


@contextmanager
def listening(lab: Lab, transport: str, shunt: bool) -> Iterator[Listener]:
    listener = Listener(lab, transport, shunt)
    yield listener
    listener.process.popen.kill()
    listener.process.popen.wait()


def arrivals(meter: Meter) -> int:
    counters = meter.read()
    return counters["IpInReceives"] + counters["Ip6InReceives"]


def is_counted(counter: str | None, drops: Counter[str], by_kernel: int) -> bool:
    """A device leaves some packets to the kernel, which counts them itself."""
    return drops == Counter([counter] if counter else []) or by_kernel > 0 and not drops


def deliver(listener: Listener, forger: Forger, *cases: tuple[bytes, Flaws]) -> list[str]:
    """Sends datagrams and then a sound one, and returns what arrived before that."""
    before = len(listener.lines())
    for payload, flaws in cases:
        forger.send_datagram(payload, flaws)
    forger.send_datagram(b"last")
    wait_until("the last arrives", lambda: "last" in "".join(listener.lines()[before:]))
    return [line for line in listener.lines()[before:] if "last" not in line]


def accelerate(listener: Listener, forger: Forger) -> None:
    def is_bypassed() -> bool:
        meter = Meter(listener.host)
        deliver(listener, forger)
        return meter.packets() == 0

    wait_until("the kernel no longer sees the datagrams", is_bypassed)


def deliver_again(
    listener: Listener, forger: Forger, expected: list[str], *cases: tuple[bytes, Flaws]
) -> list[str]:
    """Like `deliver`, but also waits for expected datagrams that the kernel delivers late."""
    before = len(listener.lines())
    deliver(listener, forger, *cases)
    wait_until(f"{expected} arrive", lambda: set(expected) <= set(listener.lines()[before:]))
    return [line for line in listener.lines()[before:] if "last" not in line]


def test_datagrams(lab: Lab, version: int) -> None:
    cases = ANY_PACKET | IP[version] | DATAGRAMS
    cases |= {f"from {source}": (Flaws(source=source), MARTIAN) for source in SOURCES[version]}
    if version == 6:
        cases["lone fragment"] = (extension(FRAGMENT, 0, 0, 0, 0, 0, 1), None)
    forger = Forger(lab, version)
    with listening(lab, "udp", shunt=False) as kernel:
        fates = {name: deliver(kernel, forger, (b"odd", it)) for name, (it, _) in cases.items()}
    assert fates["sound"] and not fates["wrong checksum"]

    with listening(lab, "udp", shunt=True) as shunt:
        accelerate(shunt, forger)
        wrong = []
        for name, (flaws, counter) in cases.items():
            drops, meter = shunt.drops(), Meter(lab.near)
            fate = deliver_again(shunt, forger, fates[name], (b"odd", flaws))
            drops = shunt.drops() - drops
            if fate != fates[name] or not is_counted(
                None if fate else counter, drops, arrivals(meter)
            ):
                wrong.append(f"{name}: {fate} for {fates[name]}, and {drops}")
        assert not wrong, "\n".join(wrong)
        assert {MALFORMED, CHECKSUM, MARTIAN} <= set(+shunt.drops())


def random_options(source: random.Random, version: int) -> Flaws:
    """Leaves out source routes and security labels, where Shunt differs from Linux."""

    def option() -> bytes:
        if version == 4:
            kind = source.choice([0, 1, 7, 7, 30, 68, 68, 130, 136, 148])
            size = source.choice([0, 1, 2, 2, 5, 6, 10])
            pointer = source.choice([0, 4, 5, 5, size + 1, size + 3])
            body = bytes([pointer, source.choice([0, 1, 3, 0xF0, 0xF3])]) + bytes(size)
            return bytes([kind]) if kind < 2 else bytes([kind, size + 2]) + body[:size]
        kind = source.choice([0, 1, 1, 5, 0x1E, 0x1E, 0x1E, 0x31, 0x5E, 0xC2, 0xC9])
        size = source.choice([0, 0, 2, 4, 6])
        return bytes([kind, size]) + bytes([source.random() < 0.2]) * size if kind else b"\0"

    listed = b"".join(option() for _ in range(source.choice([1, 1, 2, 3, 10])))
    if version == 4:
        return options(*listed[:40])
    body = listed + bytes(-(len(listed) + 2) % 8)
    if source.random() < 0.2:
        return extension(ROUTING, source.choice([0, 1, 5]), source.randrange(2), 0, 0, 0, 0)
    return extension(source.choice([HOP_BY_HOP, DESTINATION]), *body)


def test_random_options(lab: Lab, version: int) -> None:
    source, forger = random.Random(version), Forger(lab, version)
    flaws = [random_options(source, version) for _ in range(1000)]
    cases = [(f"{it.ip_options.hex()}{it.extensions or ''}".encode(), it) for it in flaws]
    # Each batch is small enough for the socket's buffer.
    batches = [cases[start : start + 50] for start in range(0, len(cases), 50)]
    with listening(lab, "udp", shunt=False) as kernel:
        fates = [deliver(kernel, forger, *batch) for batch in batches]
    assert 100 < sum(map(len, fates)) < 900

    with listening(lab, "udp", shunt=True) as shunt:
        accelerate(shunt, forger)
        for batch, expected in zip(batches, fates, strict=True):
            assert sorted(deliver_again(shunt, forger, expected, *batch)) == sorted(expected)


def converse(
    listener: Listener, forger: Forger, flaws: Flaws, await_refusal: bool
) -> tuple[tuple[bytes, bool, str], int, int]:
    """Sends a flawed segment on a new connection, and then a sound one for the same place.

    Returns the echo, whether the first was refused aloud and how the program saw the end; how
    many packets the kernel received meanwhile; and how many the warm-up sent twice.
    """
    ended, conversation = len(listener.lines()), Conversation(forger)

    def is_ready() -> bool:
        meter = Meter(listener.host)
        conversation.exchange(b"warm", may_be_lost=True)
        return not listener.shunt or meter.packets() == 0

    wait_until("the connection is adopted", is_ready)
    meter = Meter(listener.host)
    conversation.send(b"odd", flaws)
    hands_back = bool(flaws.flags & URG and not flaws.seq)
    if hands_back:
        # Otherwise the next segment may reach the kernel before this one has been replayed.
        conversation.await_echo()
    # Otherwise one acknowledgement may answer both.
    refused = await_refusal and conversation.is_refusal(conversation.receive())
    echo, refused_later = conversation.exchange(b"0123456789")
    by_kernel = arrivals(meter)
    conversation.send(b"", Flaws(flags=RST))
    wait_until("the program sees the end", lambda: len(listener.lines()) > ended)
    # A hand-back makes the kernel acknowledge once more.
    refused |= refused_later and not hands_back
    return (echo, refused, listener.lines()[-1]), by_kernel, conversation.repeats


def test_segments(lab: Lab, version: int) -> None:
    cases, forger = ANY_PACKET | IP[version] | SEGMENTS, Forger(lab, version)
    if lab.device == "mlx5":
        # Nobody counts this drop: the model takes the frame, and then finds no flow rule for it.
        cases["header past the end"] = (Flaws(data_offset=9), None)
    with listening(lab, "tcp", shunt=False) as kernel:
        fates = {name: converse(kernel, forger, it, False)[0] for name, (it, _) in cases.items()}
    assert [fates[name][:2] for name in ("sound", "reset inside the window", "urgent byte")] == [
        (b"odd3456789", False),
        (b"0123456789", True),
        (b"od3456789", False),
    ]

    with listening(lab, "tcp", shunt=True) as shunt:
        wrong = []
        for name, (flaws, counter) in cases.items():
            drops = shunt.drops()
            fate, by_kernel, repeats = converse(shunt, forger, flaws, fates[name][1])
            drops = shunt.drops() - drops
            spare = drops[REFUSED] - (counter == REFUSED)
            drops -= Counter({REFUSED: min(max(spare, 0), repeats)})
            if fate != fates[name] or not is_counted(counter, drops, by_kernel):
                wrong.append(f"{name}: {fate} for {fates[name]}, and {drops}")
        assert not wrong, "\n".join(wrong)
        assert {MALFORMED, CHECKSUM, REFUSED} <= set(+shunt.drops())
