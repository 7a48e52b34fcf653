"""A made-up neighbour of `near` whose every frame the test writes, so that any can be wrong."""

import socket
import struct
from dataclasses import dataclass, replace
from ipaddress import ip_address

from testbed.lab import PATIENCE, PORT, Lab

FIN, SYN, RST, ACK, URG = 0x01, 0x02, 0x04, 0x10, 0x20
HOP_BY_HOP, ROUTING, FRAGMENT, DESTINATION = 0, 43, 44, 60
ETH_P_ALL = 3
RETRANSMISSION = 0.3
NEAR = {4: "10.77.0.1", 6: "fd77::1"}
# No kernel has these addresses, so none answers in the forger's place.
FORGER = {4: "10.77.0.9", 6: "fd77::9"}
FORGER_MAC = bytes([2, 0, 0, 0, 0, 9])


def checksum(data: bytes) -> int:
    return 0xFFFF - int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF


@dataclass(frozen=True)
class Flaws:
    """How a frame differs from an ordinary one. Lengths and numbers are added to the true ones."""

    mac: bytes | None = None
    vlan: int | None = None
    source: str | None = None
    ip_options: bytes = b""
    # Each header's type, and its bytes after the first two.
    extensions: tuple[tuple[int, bytes], ...] = ()
    ip_length: int = 0
    ip_checksum: int = 0
    hop_limit: int = 64
    udp_length: int = 0
    checksum: int = 0
    no_checksum: bool = False
    cut: int = 0
    padding: int = 0
    flags: int = ACK
    seq: int = 0
    ack: int = 0
    data_offset: int = 0
    urgent: int = 0
    tcp_options: bytes = b""
    empty: bool = False


SOUND = Flaws()


class Forger:
    """Writes frames to `near` from the far end of its wire."""

    def __init__(self, lab: Lab, version: int) -> None:
        self.version, self.port = version, 5000
        lab.near.sh(
            f"ip neighbour replace {FORGER[version]} lladdr {FORGER_MAC.hex(':')} dev wire0"
        )
        mac = lab.near.sh("ip -brief link show wire0").split()[2]
        self._mac = bytes.fromhex(mac.replace(":", ""))
        with lab.far.namespace.entered():
            self.wire = lab.cleanup.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW))
            self.wire.bind(("wire0", ETH_P_ALL))

    def send_datagram(self, payload: bytes, flaws: Flaws = SOUND) -> None:
        length = 8 + len(payload) + flaws.udp_length
        header = struct.pack("!4H", self.port, PORT, length, 0)
        self.send(socket.IPPROTO_UDP, header + payload, flaws)

    def send(self, protocol: int, transport: bytes, flaws: Flaws) -> None:
        ends = (flaws.source or FORGER[self.version], NEAR[self.version])
        addresses = b"".join(ip_address(end).packed for end in ends)
        covered = transport[: len(transport) + min(flaws.udp_length, 0)]
        total = checksum(addresses + struct.pack("!HH", protocol, len(covered)) + covered)
        field = 6 if protocol == socket.IPPROTO_UDP else 16
        value = 0 if flaws.no_checksum else total ^ flaws.checksum
        transport = transport[:field] + value.to_bytes(2) + transport[field + 2 :]
        wrap = ipv4 if self.version == 4 else ipv6
        tag = b"" if flaws.vlan is None else struct.pack("!HH", 0x8100, flaws.vlan)
        frame = (flaws.mac or self._mac) + FORGER_MAC + tag
        frame += wrap(addresses, protocol, transport, flaws)
        self.wire.send(frame[: len(frame) - flaws.cut] + bytes(flaws.padding))


def ipv4(addresses: bytes, protocol: int, transport: bytes, flaws: Flaws) -> bytes:
    size = 20 + len(flaws.ip_options)
    length = size + len(transport) + flaws.ip_length
    start = struct.pack("!BxH4xBB", 0x40 | size // 4, length, flaws.hop_limit, protocol)
    rest = addresses + flaws.ip_options
    field = checksum(start + rest) ^ flaws.ip_checksum
    return b"\x08\x00" + start + field.to_bytes(2) + rest + transport


def ipv6(addresses: bytes, protocol: int, payload: bytes, flaws: Flaws) -> bytes:
    for kind, body in reversed(flaws.extensions):
        protocol, payload = kind, bytes([protocol, len(body) // 8]) + body + payload
    length = len(payload) + flaws.ip_length
    start = struct.pack("!IHBB", 6 << 28, length, protocol, flaws.hop_limit)
    return b"\x86\xdd" + start + addresses + payload


@dataclass(frozen=True)
class Segment:
    seq: int
    ack: int
    flags: int
    payload: bytes


class Conversation:
    """A connection from the forger to an echo server on `near`."""

    def __init__(self, forger: Forger) -> None:
        self._forger = forger
        forger.port += 1
        self._seq, self._ack, self.repeats = 1 << 20, 0, 0
        self._held: list[Segment] = []
        self.send(b"", replace(SOUND, flags=SYN, seq=-1))
        self._ack = self.receive().seq + 1
        self.send(b"")

    def send(self, payload: bytes, flaws: Flaws = SOUND) -> None:
        """Sends at the stream's position, and does not advance it."""
        numbers = ((self._seq + flaws.seq) % 2**32, (self._ack + flaws.ack) % 2**32)
        offset = 5 + len(flaws.tcp_options) // 4 + flaws.data_offset
        fields = (self._forger.port, PORT, *numbers, offset << 4, flaws.flags, 60_000, flaws.urgent)
        header = struct.pack("!HHIIBBH2xH", *fields) + flaws.tcp_options
        self._forger.send(socket.IPPROTO_TCP, header + (b"" if flaws.empty else payload), flaws)

    def receive(self, patience: float = PATIENCE) -> Segment:
        """The next segment, other than a retransmission."""
        if self._held:
            return self._held.pop()
        self._forger.wire.settimeout(patience)
        while True:
            ip = self._forger.wire.recv(2000)[14:]
            protocol, tcp = (
                (ip[9], ip[20 : int.from_bytes(ip[2:4])]) if ip[0] == 0x45 else (ip[6], ip[40:])
            )
            if protocol != socket.IPPROTO_TCP:
                continue
            _, port, seq, ack, offset, flags = struct.unpack_from("!HHIIBB", tcp)
            is_new = not self._ack or (seq - self._ack) % 2**32 < 2**31 or flags & RST
            if port == self._forger.port and is_new:
                return Segment(seq, ack, flags, tcp[offset // 16 * 4 :])

    def await_echo(self) -> None:
        """Returns once the server has begun to echo, and leaves that to be received."""
        while not (segment := self.receive()).payload:
            pass
        self._held.append(segment)

    def is_refusal(self, segment: Segment) -> bool:
        """Whether the segment is a bare ACK that acknowledges nothing new."""
        return (segment.flags, segment.ack, segment.payload) == (ACK, self._seq, b"")

    def exchange(self, message: bytes, may_be_lost: bool = False) -> tuple[bytes, bool]:
        """The echo up to the message's last byte, and whether a refusal came before it."""
        self.send(message)
        echo, refused = b"", False
        while not echo.endswith(message[-1:]):
            # A segment that arrives during an adoption may be lost, so it is sent again.
            try:
                segment = self.receive(RETRANSMISSION if may_be_lost else PATIENCE)
            except TimeoutError:
                self.repeats += 1
                assert may_be_lost and self.repeats * RETRANSMISSION < PATIENCE, "no echo came"
                self.send(message)
                continue
            if segment.flags & (RST | FIN):
                return b"reset" if segment.flags & RST else echo + b", closed", refused
            refused |= self.is_refusal(segment)
            if segment.payload:
                echo += segment.payload
                self._ack += len(segment.payload)
                self.send(b"", replace(SOUND, seq=len(message)))
        self._seq += len(message)
        return echo, refused
