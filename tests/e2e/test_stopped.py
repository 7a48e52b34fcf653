"""The kernel answers the peers of a stopped process, which afterwards goes on where it was."""

import ctypes
import fcntl
import os
import random
import signal
import socket
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from testbed.clients import count_to_end, echo, receive_exactly
from testbed.lab import PORT, PROGRAMS, Lab, Meter, Process, wait_until
from testbed.streams import MEGABYTE, End, Tools, finish

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
WAIT_FOR_THREADS_TOO = 0x40000000


@contextmanager
def by_signal(process: Process) -> Iterator[None]:
    process.popen.send_signal(signal.SIGSTOP)
    os.waitpid(process.popen.pid, os.WUNTRACED)
    yield
    process.popen.send_signal(signal.SIGCONT)


@contextmanager
def by_debugger(process: Process) -> Iterator[None]:
    def trace(request: int, thread: int) -> None:
        assert ctypes.CDLL(None).ptrace(request, thread, None, None) == 0

    threads = [int(name) for name in os.listdir(f"/proc/{process.popen.pid}/task")]
    for thread in threads:
        trace(PTRACE_SEIZE, thread)
        trace(PTRACE_INTERRUPT, thread)
        os.waitpid(thread, WAIT_FOR_THREADS_TOO)
    try:
        yield
    finally:
        for thread in threads:
            trace(PTRACE_DETACH, thread)


def is_acknowledged(client: socket.socket) -> bool:
    return fcntl.ioctl(client, termios.TIOCOUTQ, bytes(4)) == bytes(4)


def serve(lab: Lab, **settings: str) -> tuple[Process, list[socket.socket]]:
    server = lab.near.serve(sys.executable, PROGRAMS / "holder.py", PORT, shunt=True, **settings)
    clients = [lab.far.connect(lab.near, version=version) for version in (4, 6)]
    lab.near.warm_up(lambda: echo(clients, 100))
    return server, clients


@pytest.mark.parametrize("device", ["packet", "xdp", "model", "mlx5"])
@pytest.mark.needs_shunt
def test_what_the_peer_sends_is_acknowledged_and_then_read_once(lab: Lab) -> None:
    server, clients = serve(lab, adopt="always")

    for stopped in (by_signal, by_debugger):
        with stopped(server):
            for message in (b"early", b"late"):
                for client in clients:
                    client.sendall(message)
                wait_until("it is acknowledged", lambda: all(map(is_acknowledged, clients)))

        assert [receive_exactly(client, 9) for client in clients] == [b"earlylate"] * 2
        lab.near.warm_up(lambda: echo(clients, 100))
    assert {each["last_hand_back"] for each in server.sockets() if each["adoptions"]} == {"stopped"}


@pytest.mark.parametrize("device", ["packet"])
def test_keepalive_and_a_user_timeout_keep_their_connections(lab: Lab) -> None:
    server, (probing, impatient) = serve(lab)
    probing.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        probing.setsockopt(socket.SOL_TCP, option, 1)
    impatient.setsockopt(socket.SOL_TCP, socket.TCP_USER_TIMEOUT, 1500)

    with by_signal(server):
        impatient.sendall(b"hello")
        time.sleep(2.5)

    assert receive_exactly(impatient, 5) == b"hello"
    lab.near.warm_up(lambda: echo([probing, impatient], 100))


def test_a_stopped_process_that_is_killed_loses_nothing(lab: Lab) -> None:
    server, (filled, witness) = serve(lab, adopt="always")
    filled.sendall(b"!")
    wait_until("it has filled its buffer", lambda: server.stdout)

    with by_signal(server):
        witness.sendall(b"unread")
        wait_until("the kernel answers", lambda: is_acknowledged(witness))
        early = len(receive_exactly(filled, int(server.stdout) // 2))
        server.popen.kill()

    assert early + count_to_end(filled) == int(server.stdout)
    with pytest.raises(ConnectionResetError):
        witness.recv(1)


def test_a_stream_is_whole_wherever_it_is_stopped_and_continued(lab: Lab, tools: Tools) -> None:
    moments = random.Random(lab.device)
    far = End(tools, lab.far, lab.far.address)
    near = End(tools, lab.near, lab.far.address, shunt=True, adopt="always")

    near.assert_settles_on_the_fast_path()
    meter = Meter(lab.near)
    with by_signal(near.process):
        wait_until("the kernel carries the stream", lambda: meter.read()["TcpOutSegs"])
    for _ in range(6):
        near.assert_settles_on_the_fast_path()
        with by_signal(near.process):
            # The process resumes before, while or after the watcher takes its connection.
            time.sleep(moments.uniform(0.1, 0.2))
        near.carry(MEGABYTE)

    near.assert_settles_on_the_fast_path()
    finish(near, far)
