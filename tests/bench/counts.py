"""What calls cost in instructions, system calls and allocations."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from bench import callgrind
from bench.callgrind import Profile
from bench.contenders import KERNEL, Contender, Kind
from bench.match import Figures, Match, arrange, figures_in, probe
from testbed.lab import PORT

ROUNDS = 500
FOREIGN = "a call on a foreign descriptor, at worst (extra instructions)"
STYLE_ROUNDS = 51
# The rounds of each style that the probe does not count.
WARM_UP = 40


@dataclass(frozen=True)
class Call:
    """A measured function in one of the styles of probes/styles.h."""

    protocol: str
    style: str
    function: str
    label: str
    # The instructions that Shunt aims at, for each message.
    target: int | None
    messages: int = 1

    @property
    def row(self) -> str:
        return f"{self.protocol} {self.label} (instructions)"

    def cost(self, profile: Profile) -> float:
        rounds = profile.phases[self.style]
        return median(each.instructions[self.function] for each in rounds) / self.messages


CALLS = [
    Call("udp", "named", "sendto", "sendto", 290),
    Call("udp", "named", "recvfrom", "recvfrom", 400),
    Call("udp", "message", "sendmsg", "sendmsg, two pieces", 330),
    Call("udp", "message", "recvmsg", "recvmsg, two pieces", 460),
    Call("udp", "control", "send_control", "sendmsg with IP_TOS", None),
    Call("udp", "control", "receive_control", "recvmsg with IP_PKTINFO", None),
    Call("udp", "stamped", "send_source", "sendmsg with IP_PKTINFO", None),
    Call("udp", "stamped", "receive_stamp", "recvmsg with SO_TIMESTAMPNS", None),
    Call("tcp", "message", "sendmsg", "sendmsg, two pieces", 550),
    Call("tcp", "message", "recvmsg", "recvmsg, two pieces", 740),
    Call("udp", "epoll", "epoll", "epoll_wait and read", 700),
    Call("tcp", "epoll", "epoll", "epoll_wait and read", 950),
    Call("tcp", "poll", "poll", "poll and read", 950),
    Call("tcp", "select", "select", "select and read", None),
    Call("udp", "epoll-many", "epoll_many", "epoll_wait and read, each of 16", None, messages=16),
    Call("tcp", "epoll-many", "epoll_many", "epoll_wait and read, each of 16", None, messages=16),
    Call("tcp", "select-many", "select_many", "select and read, each of 16", None, messages=16),
    Call("udp", "batch", "sendmmsg", "sendmmsg, each of 16", 200, messages=16),
    Call("udp", "batch", "recvmmsg", "recvmmsg, each of 16", 300, messages=16),
    Call("tcp", "idle", "idle_epoll", "epoll_wait that finds nothing", 220),
    Call("tcp", "idle", "idle_recv", "recv that finds nothing", 150),
    Call("udp", "long", "write", "send of 1,200 bytes", 450),
    Call("tcp", "long", "write", "send of 1,200 bytes", 650),
    Call("tcp", "bulk", "write", "send of 16 KB", 4500),
    Call("tcp", "bulk", "read", "recv of 16 KB", 9000),
    Call("udp", "named6", "sendto", "sendto, IPv6", None),
    Call("udp", "named6", "recvfrom", "recvfrom, IPv6", None),
    Call("udp", "control6", "send_control", "sendmsg with IPV6_TCLASS", None),
    Call("udp", "control6", "receive_control", "recvmsg with IPV6_PKTINFO", None),
    Call("tcp", "epoll6", "write", "write, IPv6", None),
    Call("tcp", "epoll6", "epoll", "epoll_wait and read, IPv6", None),
]


def count(match: Match, *arguments: object) -> Profile:
    client = match.start(*callgrind.command(match.lab.folder), probe("counted"), *arguments)
    printed = figures_in(client.finish())
    profile = callgrind.read(match.lab.folder / str(client.popen.pid))
    profile.seconds = printed.get("seconds", 0)
    return profile


def count_messages(
    contender: Contender, protocol: str, rounds: int, mode: str = "", styles: Sequence[str] = ()
) -> Profile:
    with arrange(contender) as match:
        # Valgrind makes the program so slow that the service thread would often do its polling.
        match.settings = {"adopt": "always", "service_interval": "25ms"}
        match.profile = "latency"
        # The server's kernel must not retransmit or probe its neighbour: that would be counted too.
        for address in match.lab.far.addresses.values():
            match.lab.near.sh(f"ip route add {address} dev wire0 rto_min 10s")
        match.introduce_hosts()
        server = "udp" if protocol == "udp" else "framed" if styles else "threads"
        match.serve(probe("echo"), server, "::", PORT, plain=True)
        more = [match.lab.near.addresses[6], *styles] if styles else []
        profile = count(match, protocol, rounds, match.address, PORT, mode, *more)
        # The kernel carries the first few exchanges of each of the styles' many sockets.
        each = {call.style: call.messages for call in CALLS if call.style in styles}
        exchanges = sum((rounds + WARM_UP) * count for count in each.values())
        match.require_bypass(exchanges or rounds, 0.8 if styles else 0.9)
    return profile


def messages(protocol: str, match: Match) -> Figures:
    busy = count_messages(match.contender, protocol, ROUNDS)
    silent = count_messages(match.contender, protocol, ROUNDS, "silent")
    # What other threads do in the same time without messages is not work on messages.
    moved = busy.elsewhere - silent.elsewhere * busy.seconds / silent.seconds
    rounds = busy.phases["traffic"]
    return {
        f"{protocol} send (instructions)": fmean(each.instructions["send"] for each in rounds),
        f"{protocol} recv (instructions)": fmean(each.instructions["recv"] for each in rounds),
        f"{protocol} exchange, on other threads (instructions)": max(moved / ROUNDS, 0),
        f"{protocol} exchange (system calls)": fmean(each.system_calls for each in rounds),
        f"{protocol} exchange (allocations)": fmean(each.allocations for each in rounds),
    }


def calls_of(contender: Contender, protocol: str) -> list[Call]:
    """libvma leaves IPv6 to the kernel, whose instructions callgrind cannot count."""
    calls = [call for call in CALLS if call.protocol == protocol]
    return [
        call for call in calls if not (call.style.endswith("6") and contender.kind in Kind.PEERS)
    ]


def count_styles(contender: Contender, protocol: str, rounds: int, clock: str) -> Profile:
    names = dict.fromkeys(call.style for call in calls_of(contender, protocol))
    return count_messages(contender, protocol, rounds, clock, list(names))


def styles(protocol: str, match: Match) -> Figures:
    profile = count_styles(match.contender, protocol, STYLE_ROUNDS, "running")
    return {call.row: call.cost(profile) for call in calls_of(match.contender, protocol)}


def extra_on_foreign_descriptors(contender: Contender) -> dict[str, float]:
    """For each call, how many more instructions it takes than without the library."""

    def typical(contender: Contender) -> dict[str, float]:
        with arrange(contender) as match:
            rounds = [each.instructions for each in count(match, "foreign", 5).phases["traffic"]]
        return {name: median(each[name] for each in rounds) for name in rounds[0]}

    before, after = typical(KERNEL), typical(contender)
    return {name.removeprefix("foreign_"): after[name] - before[name] for name in before}


def foreign(match: Match) -> Figures:
    return {FOREIGN: max(extra_on_foreign_descriptors(match.contender).values())}
