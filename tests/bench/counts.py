"""What calls cost in instructions, system calls and allocations."""

from statistics import fmean, median

from bench import callgrind
from bench.callgrind import Profile
from bench.contenders import KERNEL, Contender
from bench.match import Figures, Match, arrange, figures_in, probe
from testbed.lab import PORT

ROUNDS = 500
FOREIGN = "a call on a foreign descriptor, at worst (extra instructions)"


def count(match: Match, *arguments: object) -> Profile:
    client = match.start(*callgrind.command(match.lab.folder), probe("counted"), *arguments)
    printed = figures_in(client.finish())
    profile = callgrind.read(match.lab.folder / str(client.popen.pid))
    profile.seconds = printed.get("seconds", 0)
    return profile


def count_messages(contender: Contender, protocol: str, rounds: int, *more: str) -> Profile:
    with arrange(contender) as match:
        # Valgrind makes the program so slow that the service thread would often do its polling.
        match.settings = {"adopt": "always", "service_interval": "25ms"}
        match.profile = "latency"
        # The server's kernel must not retransmit or probe its neighbour: that would be counted too.
        match.lab.near.sh(f"ip route add {match.lab.far.address} dev wire0 rto_min 10s")
        match.introduce_hosts()
        mode = "udp" if protocol == "udp" else "threads"
        match.serve(probe("echo"), mode, match.address, PORT, plain=True)
        profile = count(match, protocol, rounds, match.address, PORT, *more)
        match.require_bypass(rounds, 0.9)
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
