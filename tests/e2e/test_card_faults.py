"""A card fails under a program, which loses no byte of its stream, and Shunt no buffer."""

import errno
import signal
import socket
import struct
from itertools import count

import pytest

from testbed.cards import Card, Puppet
from testbed.lab import PORT, Lab, Meter, wait_until
from testbed.streams import MEGABYTE, End, Tools, finish

RECEIVE_QUEUE = 256

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["mlx5", "verbs"])]


class Transfer:
    """A stream that flows both ways on the card."""

    def __init__(self, lab: Lab, tools: Tools) -> None:
        self.far = End(tools, lab.far, lab.far.address)
        settings = {"adopt": "always", "receive_queue": str(RECEIVE_QUEUE)}
        self.near = End(tools, lab.near, lab.far.address, shunt=True, **settings)
        self.card = Card(self.near.process)
        self.near.assert_settles_on_the_fast_path()

    def assert_recovers(self) -> None:
        self.near.assert_settles_on_the_fast_path()

        def has_every_buffer() -> bool:
            (ring,) = self.near.process.report()["rings"]
            return bool(ring["free_buffers"] + RECEIVE_QUEUE == ring["total_buffers"])

        self.far.process.popen.send_signal(signal.SIGSTOP)
        wait_until("each buffer is free or awaits a frame", has_every_buffer)
        self.far.process.popen.send_signal(signal.SIGCONT)
        finish(self.near, self.far)
        assert self.card.total("violations") == 0, self.near.process.stderr


@pytest.mark.parametrize("fault", ["send_error=4", "qp_fatal"])
def test_an_error_restarts_the_queue_pair(lab: Lab, tools: Tools, fault: str) -> None:
    transfer = Transfer(lab, tools)

    transfer.card.control(fault)

    wait_until(
        "the error has been seen",
        lambda: transfer.near.process.report()["rings"][0]["error_completions"],
    )
    transfer.assert_recovers()
    assert len(transfer.card.opens()) == 1


def test_a_failed_receive_queue_is_replaced(lab: Lab, tools: Tools) -> None:
    transfer = Transfer(lab, tools)

    transfer.card.control("receive_error=4")

    wait_until("the card has been opened anew", lambda: len(transfer.card.opens()) > 1)
    transfer.assert_recovers()


def test_a_port_goes_down_and_comes_back(lab: Lab, tools: Tools) -> None:
    transfer = Transfer(lab, tools)

    transfer.card.control("port_down")
    wait_until("the kernel has it", lambda: not transfer.near.process.sockets()[0]["accelerated"])
    # The card's port is down but the veth is not, so the kernel can show that it has the stream.
    transfer.near.carry(MEGABYTE)
    transfer.card.control("port_up")

    transfer.assert_recovers()
    assert len(transfer.card.opens()) == 1


def test_a_dead_card_is_closed_and_opened_anew(lab: Lab, tools: Tools) -> None:
    transfer = Transfer(lab, tools)

    transfer.card.control("fatal")

    wait_until("all is destroyed", lambda: transfer.card.opens()[0]["objects"] == 0)
    transfer.assert_recovers()
    assert len(transfer.card.opens()) == 2


def test_each_set_up_call_fails_in_turn(lab: Lab, tools: Tools) -> None:
    size, refusals = MEGABYTE // 16, 0
    lab.far.serve("socat", f"TCP-LISTEN:{PORT},fork", "PIPE")

    for call in count(1):
        meter = Meter(lab.near)
        settings = {"adopt": "always", "test_card": f"fail_call={call}"}
        role = ("--send", size, "--bursts", 4000)
        near = End(tools, lab.near, lab.far.address, *role, shunt=True, **settings)
        near.process.finish()

        assert near.counts() == (size, size)
        first = Card(near.process).opens()[0]
        if not first["failed_calls"]:
            break
        # libmlx5 absorbs some failures, and others cost one adoption but not the ring.
        if "running on the kernel" in near.process.stderr:
            refusals += 1
            (line,) = near.process.stderr.splitlines()
            assert "wire0: " in line
            assert first["objects"] == 0 and meter.octets() > 2 * size

    assert refusals >= 10 and first["frames_sent"] and near.process.stderr == ""


@pytest.mark.parametrize("size", [100, 3000], ids=["full ring", "through the kernel"])
def test_a_card_that_stops_sending_blocks_only_the_sender(lab: Lab, size: int) -> None:
    puppet = Puppet(lab, "udp", send_queue="16")
    puppet.settle()
    puppet.card.control("hold")
    wait_until("the card holds its sends", lambda: puppet.card.total("held"))
    meter = Meter(lab.near)

    assert puppet.call("send_one", 100) == 0
    sent = puppet.call("send_until_refused", size)
    assert sent < 1000 and not puppet.call("await_edge", 0)
    assert puppet.call("send_until_interrupted", size) == errno.EINTR
    puppet.call("set_option", socket.SO_SNDTIMEO, struct.pack("qq", 0, 10_000).hex())
    assert puppet.call("send_one", size) == errno.EAGAIN
    puppet.call("set_option", socket.SO_SNDTIMEO, bytes(16).hex())
    puppet.call("send_on_another_thread", size)
    assert not puppet.call("await_edge", 0.01) and meter.read()["UdpOutDatagrams"] == 0

    puppet.card.control("hold=0")

    assert puppet.call("await_edge", 10)
    assert puppet.call("echoed_numbers", sent + 1) == list(range(sent + 1))


def test_a_slow_flow_rule_holds_up_no_other_socket(lab: Lab) -> None:
    lab.far.serve("socat", f"TCP-LISTEN:{PORT},nodelay", "PIPE")
    puppet = Puppet(lab, "udp")
    wait_until("both servers listen", lambda: lab.far.sh(f"ss -Hlnu sport = {PORT}"))
    puppet.settle()
    card = puppet.card
    card.control("hold_rules")

    puppet.call("connect_on_another_thread", PORT)
    wait_until("the connection's rule is being made", lambda: card.total("held_rules"))
    assert puppet.is_bypassed()

    card.control("hold_rules=0")
    wait_until("it is adopted", lambda: puppet.process.report()["totals"]["adoptions"] == 2)
    puppet.call("use_other")
    card.control("hold_rules")

    puppet.call("close_on_another_thread")
    wait_until("the rule is being removed", lambda: card.total("held_rules"))
    puppet.call("echo", 10)

    card.control("hold_rules=0")
    wait_until("the rule is gone", lambda: card.total("rules") == 1)
    puppet.settle()
