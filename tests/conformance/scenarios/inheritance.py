"""Sockets that another program inherits only because they are not close-on-exec."""

import os
import subprocess
from select import EPOLLIN
from socket import socket

from support.counters import kernel_packets
from support.half import MEASURED, Half
from support.processes import reap
from support.readiness import events, watch
from support.results import until
from support.transfer import exactly


def echo(t: Half, s: socket) -> None:
    """A full stop asks for a warm-up, and an exclamation mark ends the talk."""
    while data := s.recv(100):
        if data == b".":
            t.warm(s)
        elif data == b"!":
            return
        else:
            s.sendall(data)


def chat(s: socket, rounds: int) -> None:
    for _ in range(rounds):
        s.sendall(b"?")
        assert s.recv(1) == b"?"


def bypassed_again(t: Half, s: socket) -> None:
    """Talks until a wrapper has the socket again, and then has the suite check that."""

    def quiet() -> bool:
        before = kernel_packets()
        chat(s, MEASURED // 10)
        return kernel_packets() == before

    if os.environ.get("LD_PRELOAD"):
        until(quiet, 5)
    s.sendall(b".")
    t.warm(s)


def fork_and_exec() -> int:
    if child := os.fork():
        return reap(child)
    os.execvp("true", ["true"])


class taken_back_after_each_kind_of_child:
    """A connection in an epoll set, both inheritable, leaves the kernel again once a child ends."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep = watch(s, EPOLLIN)
        s.set_inheritable(True)
        os.set_inheritable(ep.fileno(), True)
        starters = {
            "system": lambda: os.system("true"),
            "vfork": lambda: subprocess.call(["true"], close_fds=False),
            "fork": fork_and_exec,
        }
        for label, start in starters.items():
            t.call(label, start)
            bypassed_again(t, s)
            s.send(b"?")
            t.note("events", (events(ep), s.recv(1)))
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        echo(t, t.accept())


class taken_back_from_a_child_that_closes_it:
    """As with Java's ProcessBuilder: the child lives on, but closes what it inherited."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        s.set_inheritable(True)
        command = ["sh", "-c", f"exec cat {s.fileno()}>&-"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, close_fds=False) as child:
            bypassed_again(t, s)
            t.note("the child has ended", child.poll() is not None)
        s.send(b"!")

    @staticmethod
    def peer(t: Half) -> None:
        echo(t, t.udp())


class kept_by_a_grandchild:
    """An orphan that got the socket under another number can still use it, much later."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s, go = t.connect(), f"{t.dir}/go"
        s.set_inheritable(True)
        os.mkfifo(go)
        fd = s.fileno()
        t.call("system", os.system, f"(read -r line <{go}; printf orphan) >&{fd} {fd}>&- &")
        until(lambda: chat(s, 10), 0.3)
        with open(go, "w") as fifo:
            fifo.write("\n")
        t.note("echo", exactly(s, 6))
        bypassed_again(t, s)
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        echo(t, t.accept())
