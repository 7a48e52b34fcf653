"""What calls cost in instructions, system calls and allocations."""

from dataclasses import dataclass
from statistics import fmean, median

from bench import callgrind
from bench.callgrind import Profile
from bench.contenders import KERNEL, Contender
from bench.match import Figures, Match, arrange, figures_in, probe
from testbed.lab import PORT

ROUNDS = 500
FOREIGN = "a call on a foreign descriptor, at worst (extra instructions)"
STYLE_ROUNDS = 51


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
    Call("tcp", "message", "sendmsg", "sendmsg, two pieces", 550),
    Call("tcp", "message", "recvmsg", "recvmsg, two pieces", 740),
    Call("udp", "epoll", "epoll", "epoll_wait and read", 700),
    Call("tcp", "epoll", "epoll", "epoll_wait and read", 950),
    Call("tcp", "poll", "poll", "poll and read", 950),
    Call("tcp", "select", "select", "select and read", None),
    Call("udp", "batch", "sendmmsg", "sendmmsg, each of 16", 200, messages=16),
    Call("udp", "batch", "recvmmsg", "recvmmsg, each of 16", 300, messages=16),
    Call("tcp", "idle", "idle_epoll", "epoll_wait that finds nothing", 220),
    Call("tcp", "idle", "idle_recv", "recv that finds nothing", 150),
    Call("udp", "long", "write", "send of 1,200 bytes", 450),
    Call("tcp", "long", "write", "send of 1,200 bytes", 650),
    Call("tcp", "bulk", "write", "send of 16 KB", 4500),
    Call("tcp", "bulk", "read", "recv of 16 KB", 9000),
]


def count(match: Match, *arguments: object) -> Profile:
    client = match.start(*callgrind.command(match.lab.folder), probe("counted"), *arguments)
    printed = figures_in(client.finish())
    profile = callgrind.read(match.lab.folder / str(client.popen.pid))
    profile.seconds = printed.get("seconds", 0)
    return profile


def count_messages(
    contender: Contender, protocol: str, rounds: int, *more: str, server: str = "threads"
) -> Profile:
    with arrange(contender) as match:
        # Valgrind makes the program so slow that the service thread would often do its polling.
        match.settings = {"adopt": "always", "service_interval": "25ms"}
        match.profile = "latency"
        # The server's kernel must not retransmit or probe its neighbour: that would be counted too.
        match.lab.near.sh(f"ip route add {match.lab.far.address} dev wire0 rto_min 10s")
        match.introduce_hosts()
        mode = "udp" if protocol == "udp" else server
        match.serve(probe("echo"), mode, match.address, PORT, plain=True)
        profile = count(match, protocol, rounds, match.address, PORT, *more)
        match.require_bypass(sum(map(len, profile.phases.values())) if more[1:] else rounds, 0.9)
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


def calls_of(protocol: str) -> list[Call]:
    return [call for call in CALLS if call.protocol == protocol]


def count_styles(contender: Contender, protocol: str, rounds: int, clock: str) -> Profile:
    names = dict.fromkeys(call.style for call in calls_of(protocol))
    return count_messages(contender, protocol, rounds, clock, *names, server="framed")


def styles(protocol: str, match: Match) -> Figures:
    profile = count_styles(match.contender, protocol, STYLE_ROUNDS, "running")
    return {call.row: call.cost(profile) for call in calls_of(protocol)}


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
