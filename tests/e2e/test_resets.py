"""A call that reports a connection's state sees a reset that is still in the ring."""

import socket
import struct
import sys
import threading

import pytest

from testbed.lab import PORT, PROGRAMS, Lab

QUESTIONS = {
    "getpeername": ("peer_name_error()", "'ENOTCONN'"),
    "state": ("connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]", "7"),
}


def echo(connection: socket.socket, rounds: int) -> None:
    for _ in range(rounds):
        connection.send(connection.recv(4))


# On a veth, this device has the reset by the time that the peer's `close` returns.
@pytest.mark.parametrize("device", ["packet"])
@pytest.mark.parametrize("call", QUESTIONS)
def test_the_first_call_after_a_reset_sees_it(lab: Lab, call: str) -> None:
    listener = lab.far.open_socket()
    listener.bind((lab.far.address, PORT))
    listener.listen()
    command = (sys.executable, "-S", PROGRAMS / "claimant.py", lab.far.address, PORT)
    program = lab.near.start(*command, shunt=True, service_interval="25ms")
    program.ask("connect()")
    peer = listener.accept()[0]

    def talk() -> int:
        (server := threading.Thread(target=echo, args=(peer, 200))).start()
        messages = int(program.ask("talk()"))
        server.join()
        return messages

    lab.near.warm_up(talk)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()

    question, answer = QUESTIONS[call]
    assert program.ask(question) == answer
