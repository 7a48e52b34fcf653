"""How long messages and calls take."""

from bench.contenders import Kind
from bench.match import Figures, Match, figures_in, number, probe
from testbed.lab import PORT

RANKS = (25, 50, 75, 90, 99, 99.9, 99.99)
LONG_DATAGRAM = "udp half round trip of 8,000 bytes, p50 (us)"
LONG_MESSAGE = "tcp half round trip of 16 KB, p50 (us)"


def percentile_row(protocol: str, rank: float) -> str:
    return f"{protocol} half round trip, p{rank:g} (us)"


def ping_pong(protocol: str, match: Match) -> Figures:
    times = bare(match) if match.contender.kind is Kind.BARE else sockperf(protocol, match)
    return {percentile_row(protocol, rank): time for rank, time in zip(RANKS, times, strict=True)}


def long_datagrams(match: Match) -> Figures:
    return {LONG_DATAGRAM: sockperf("udp", match, 8000)[RANKS.index(50)]}


def long_messages(match: Match) -> Figures:
    return {LONG_MESSAGE: sockperf("tcp", match, 16 << 10)[RANKS.index(50)]}


def sockperf(
    protocol: str, match: Match, size: int = 64, most_per_second: int = 2_000_000
) -> list[float]:
    match.profile = "latency"
    options: list[object] = ["--ip", match.address, "--port", PORT]
    options += ["--tcp"] * (protocol == "tcp") + ["--nonblocked"] * match.spins
    timing: list[object] = ["--msg-size", size, "--time", match.seconds, "--mps", most_per_second]
    match.serve("sockperf", "server", *options)
    report = match.start("sockperf", "ping-pong", *options, *timing).finish()
    match.require_bypass(number(r"\[Total Run\].*ReceivedMessages=(\d+)", report))
    return [number(rf" {rank:.3f} =\s+([\d.]+)", report) for rank in RANKS]


def bare(match: Match) -> list[float]:
    transport = match.contender.name.removeprefix("bare-")
    place = match.lab.folder / "lanes" if transport == "memory" else "wire0"
    arguments = transport, place, match.seconds
    server = match.start(probe("floor"), "answer", *arguments, host=match.lab.near)
    match.await_figure(server, "ready")
    figures = match.ask("floor", "ask", *arguments)
    return [figures[f"{rank:g}"] for rank in RANKS]


def time_in_calls(match: Match) -> Figures:
    """The card's thread and the server share the first core, and the calls have the last."""
    match.profile, match.settings = "latency", {"adopt": "always"}
    # libvma turns BlueFlame off in a virtual machine, so nobody gets it.
    match.card = ["blueflame=0"]
    own_core, match.cores[match.lab.far] = match.cores[match.lab.far], match.cores[match.lab.near]
    figures: Figures = {}
    exchanges = 0.0
    for protocol, mode in ("udp", "udp"), ("tcp", "threads"):
        server = match.serve(probe("echo"), mode, match.address, PORT, plain=True)
        timed = match.ask("timed", protocol, match.address, PORT, match.seconds, own_core)
        figures |= {f"{protocol} {call} (ns inside)": timed[call] for call in ("send", "recv")}
        exchanges += timed["exchanges"]
        server.popen.kill()
        server.popen.wait()
    match.require_bypass(exchanges)
    return figures


def after_silence(match: Match) -> Figures:
    match.profile, match.settings = "latency", {"adopt": "always"}
    match.serve(probe("echo"), "spin" if match.spins else "threads", match.address, PORT)
    mode = "silence-spinning" if match.spins else "silence"
    figures = match.ask("moments", mode, match.address, PORT)
    match.require_bypass(figures["exchanges"], 0.9)
    return {"tcp half round trip after 50 ms of silence (us)": figures["first"]}


def pauses(match: Match) -> Figures:
    """Only the client is under Shunt, so that one pause is seen at a time."""
    closed = match.lab.folder / "closed"
    match.profile, match.settings = "latency", {"stats_file": str(closed)}
    match.serve(probe("echo"), "spin", match.address, PORT, plain=True)
    client = match.start(probe("moments"), "pauses", match.address, PORT)
    figures = figures_in(client.finish())
    moved = closed.read_text().count("last_hand_back=unusual_call")
    assert moved > 15, f"only {moved} connections were adopted and handed back"
    return {f"pause of one {name} (us)": figures[name] for name in ("adoption", "hand-back")}
