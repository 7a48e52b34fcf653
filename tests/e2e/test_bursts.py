"""A burst of datagrams that fits the socket's buffer is whole, however short the ring is."""

import os
import signal
import socket
import sys

import pytest

from testbed.lab import PORT, PROGRAMS, Lab, Meter, Process, wait_until

pytestmark = pytest.mark.needs_shunt

GROUP = "239.7.7.7"
BURST = 6000
# The kernel doubles it, and charges about 800 bytes for a datagram.
BUFFER = 4 << 20


class Feed:
    """Numbered datagrams from the far host to a `counter.py` on the near one."""

    def __init__(self, lab: Lab, to: str, **settings: str) -> None:
        for host in lab.near, lab.far:
            host.sh("ip route add 224.0.0.0/4 dev wire0")
        program = (sys.executable, PROGRAMS / "counter.py", PORT, *[to] * (to == GROUP))
        self.counter: Process = lab.near.serve(*program, shunt=True, **settings)
        self._sender = lab.far.open_socket(socket.SOCK_DGRAM)
        self._sender.connect((to, PORT))

    def send(self, count: int) -> None:
        # A veth keeps packets in order only on one CPU.
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(allowed)})
        try:
            for number in range(count):
                self._sender.send(b"%d" % number)
        finally:
            os.sched_setaffinity(0, allowed)

    def read(self, count: int) -> None:
        assert int(self.counter.ask(f"read {count}")) == count

    def trickle(self) -> int:
        """A load that fits the shortest queue."""
        for _ in range(6):
            self.send(8)
            self.read(8)
        return 48

    def send_while_stopped(self) -> None:
        self.counter.popen.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.counter.popen.pid, os.WSTOPPED)
        self.send(BURST)
        self.counter.popen.send_signal(signal.SIGCONT)

    def burst_while_stopped(self) -> None:
        self.send_while_stopped()
        self.read(BURST)


@pytest.mark.parametrize("to", ["10.77.0.1", GROUP])
@pytest.mark.parametrize("device", ["packet", "xdp", "model", "mlx5"])
def test_a_stopped_process_gets_a_burst_in_order(lab: Lab, to: str) -> None:
    feed = Feed(lab, to, adopt="always", receive_queue="16")
    feed.counter.ask(f"buffer {BUFFER}")
    lab.near.warm_up(feed.trickle)
    meter = Meter(lab.near)

    feed.burst_while_stopped()

    # `xdp` leaves what its queue cannot hold to the kernel's socket.
    if lab.device != "xdp" or to == GROUP:
        meter.assert_packets_bypassed(BURST, 0.99)
    meter = Meter(lab.near)
    meter.assert_packets_bypassed(feed.trickle(), 0.9)


@pytest.mark.parametrize("device", ["packet", "model"])
def test_what_a_small_buffer_cannot_hold_is_counted(lab: Lab) -> None:
    feed = Feed(lab, lab.near.address, adopt="always", receive_queue="16")
    lab.near.warm_up(feed.trickle)

    feed.send_while_stopped()
    dropped = BURST - int(feed.counter.ask("drain"))

    def drops() -> dict[str, int]:
        (counters,) = feed.counter.report()["sockets"]
        return {name: count for name, count in counters.items() if name.startswith("drops_")}

    wait_until("every drop is counted", lambda: sum(drops().values()) == dropped)
    assert dropped > 0


@pytest.mark.parametrize("device", ["mlx5"])
def test_a_card_in_use_gets_a_deeper_queue_when_a_buffer_grows(lab: Lab) -> None:
    lab.far.serve("socat", f"TCP-LISTEN:{PORT},nodelay", "PIPE")
    feed = Feed(lab, lab.near.address, adopt="always")

    def load() -> int:
        feed.counter.ask(f"echo {lab.far.address} 100")
        return 200 + feed.trickle()

    def buffers() -> list[int]:
        return [ring["total_buffers"] for ring in feed.counter.report()["rings"]]

    lab.near.warm_up(load)
    assert buffers() == [512 + 2048]

    feed.counter.ask(f"buffer {BUFFER}")
    wait_until("the queue is deeper", lambda: load() and max(buffers(), default=0) > BURST)

    lab.near.warm_up(load)
    meter = Meter(lab.near)
    feed.burst_while_stopped()
    meter.assert_packets_bypassed(BURST, 0.99)
