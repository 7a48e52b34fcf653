"""Sockets shared between threads."""

import os
import select
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from select import EPOLLIN, EPOLLONESHOT
from socket import MSG_DONTWAIT, MSG_WAITALL, SHUT_RD, SHUT_RDWR, SHUT_WR, create_connection, socket

from support.constants import PATIENCE, PEER, PORT
from support.half import Half
from support.readiness import arrived, events, ready
from support.results import show
from support.sockets import tight
from support.threads import Blocked
from support.transfer import exactly, pattern, to_end


def echo(s: socket) -> None:
    while data := s.recv(1 << 16):
        s.sendall(data)


class one_sends_while_one_receives:
    """A megabyte goes out from one thread while another reads the echo."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s, data = t.connect(), pattern(1 << 20)
        reader = Blocked(exactly, s, len(data))
        s.sendall(data)
        t.note("intact", reader.result(2 * PATIENCE) == data)
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        echo(t.accept())


class a_connection_each:
    """Threads converse at once on connections that another thread made."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        def converse(s: socket) -> bool:
            requests = [b"%d:%d" % (s.fileno(), i) for i in range(100)]
            with s:
                return all(s.send(data) and exactly(s, len(data)) == data for data in requests)

        sockets = [t.connect()] + [create_connection((PEER, PORT)) for _ in range(3)]
        t.note("intact", list(ThreadPoolExecutor(4).map(converse, sockets)))

    @staticmethod
    def peer(t: Half) -> None:
        sockets = [t.accept()] + [t.listener.accept()[0] for _ in range(3)]
        list(ThreadPoolExecutor(4).map(echo, sockets))


class writers_share_a_stream:
    """Small writes from several threads stay whole, and each thread's stay in order."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()

        def write(writer: int) -> int:
            return sum(s.send(struct.pack("BB6x", writer, i)) for i in range(200))

        t.note("sent", list(ThreadPoolExecutor(4).map(write, range(4))))
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        records = list(struct.iter_unpack("BB6x", to_end(t.accept())[0]))
        orders = [[i for who, i in records if who == writer] for writer in range(4)]
        t.note("in order", [order == list(range(200)) for order in orders])


class readers_share_datagrams:
    """Threads blocked on copies of one socket get one datagram each."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.udp()
        readers = [Blocked(copy.recv, 9) for copy in (s, s.dup(), s.dup())]
        t.meet()
        t.note("got", sorted(show(reader.result()) for reader in readers))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.udp()
        t.meet()
        for data in (b"a", b"b", b"c"):
            s.send(data)


class added_under_a_waiter:
    """A thread asleep in epoll_wait sees what another adds, re-arms, or adds before data comes."""

    ends = "epoll"

    @staticmethod
    def subject(t: Half) -> None:
        s, ep = t.connect(), select.epoll()
        arrived(s, 3)
        for change in (ep.register, ep.modify):
            waiter = Blocked(events, ep)
            change(s, EPOLLIN | EPOLLONESHOT)
            t.note(change.__name__, waiter.result())
        ep.unregister(s)
        s.recv(9)
        waiter = Blocked(events, ep)
        ep.register(s, EPOLLIN)
        t.meet()
        t.note("later data", (waiter.result(), s.recv(9)))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        for data in (b"one", b"two"):
            s.send(data)
            t.meet()


class shutdown_wakes_the_blocked:
    """shutdown wakes a reader, a poll and a writer in other threads, on TCP and on UDP."""

    ends = "closing", "closing"

    @staticmethod
    def subject(t: Half) -> None:
        datagrams, stream = t.udp(), t.connect(tight)
        data = pattern(1 << 21)
        waiters = [Blocked(datagrams.recv, 9), Blocked(stream.recv, 9), Blocked(ready, stream)]
        writer = Blocked(stream.send, data)
        t.wait("sending")
        datagrams.shutdown(SHUT_RD)
        stream.shutdown(SHUT_RDWR)
        t.note("woken with", [waiter.result() for waiter in waiters])
        t.note("wrote a part", 0 < writer.result() < len(data))
        t.post("filled", writer.result())

    @staticmethod
    def peer(t: Half) -> None:
        t.udp()
        s = t.accept(tight)
        t.post("sending", ready(s))
        t.expect_pattern(s)


class a_blocked_reader_keeps_its_goal:
    """MSG_WAITALL still holds after another thread has shut the sending side down."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        def read() -> bytes:
            # The first call does whatever upkeep is due, so that the second finds nothing to do.
            with suppress(BlockingIOError):
                s.recv(8, MSG_DONTWAIT)
            return s.recv(8, MSG_WAITALL)

        s = t.connect()
        time.sleep(0.3)  # The warm-up's timers would wake the reader.
        reader = Blocked(read)
        s.shutdown(SHUT_WR)
        t.note("got", reader.result())

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.note("stream", to_end(s))
        s.send(b"half")
        time.sleep(0.1)
        s.send(b"more")


class blocked_calls_ignore_a_new_mode:
    """Calls that are waiting go on to their end after another thread has set O_NONBLOCK."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight)
        reader, writer = Blocked(s.recv, 6, MSG_WAITALL), Blocked(s.send, pattern(1 << 20))
        os.set_blocking(s.fileno(), False)
        t.meet()
        t.note("sent", writer.result())
        t.note("received", reader.result())
        t.call("a new call", s.recv, 9)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(tight)
        t.meet()
        s.send(b"one")
        t.note("got", exactly(s, 1 << 20))
        s.send(b"two")
        t.meet()
