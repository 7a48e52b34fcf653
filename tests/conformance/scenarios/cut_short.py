"""Blocking calls that end before they have all that they asked for."""

import os
from socket import (
    MSG_NOSIGNAL,
    MSG_OOB,
    MSG_PEEK,
    MSG_WAITALL,
    SHUT_RD,
    SO_ERROR,
    SO_RCVTIMEO,
    SOL_SOCKET,
)

from support.clib import c, c_recv
from support.half import Half
from support.messages import receive_message
from support.readiness import arrived
from support.sockets import abort, set_timeout, tight
from support.threads import Blocked
from support.transfer import pattern


class header_is_filled_in:
    """recvmsg reports no sender, flags or control messages after a timeout, signal or reset."""

    ends = "closing", "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s, datagrams = t.connect(), t.udp()
        arrived(s, 3)
        set_timeout(s, SO_RCVTIMEO, 0.01)
        t.note("timeout", receive_message(s, 9, MSG_WAITALL | MSG_PEEK))
        set_timeout(s, SO_RCVTIMEO, 0)
        with t.ticking(restart=True):
            t.note("signal", receive_message(s, 9, MSG_WAITALL | MSG_PEEK))
        reader = Blocked(receive_message, s, 9, MSG_WAITALL)
        t.meet()
        t.note("reset", reader.result())
        reader = Blocked(receive_message, datagrams, 9, 0)
        datagrams.shutdown(SHUT_RD)
        t.note("shutdown", reader.result())

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.udp()
        s.send(b"abc")
        t.meet()
        abort(s)


class by_urgent_data:
    """MSG_WAITALL stops at an urgent byte that comes while it waits, with or without MSG_PEEK."""

    ends = "urgent_data", "urgent_data"

    @staticmethod
    def subject(t: Half) -> None:
        for s, flags in (t.connect(), 0), (t.connect(v6=True), MSG_PEEK):
            t.meet()
            arrived(s, 3)
            reader = Blocked(s.recv, 9, MSG_WAITALL | flags)
            t.meet()
            t.note("up to the mark", reader.result())
            t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        for s in t.accept(), t.accept(v6=True):
            t.meet()
            s.send(b"abc")
            t.meet()
            s.send(b"d!", MSG_OOB)
            t.meet()


class errors_that_are_kept:
    """A receive of no bytes leaves a reset for the next call, and so does one under AF_UNSPEC."""

    ends = "closing", "unusual_call"

    @staticmethod
    def subject(t: Half) -> None:
        reset, disconnected = t.connect(), t.connect(v6=True)
        readers = Blocked(c_recv, reset, 0), Blocked(c_recv, disconnected, 9)
        c.connect(disconnected, bytes(16), 16)
        t.meet()
        t.note("blocked", [reader.result() for reader in readers])
        t.note("kept", [s.getsockopt(SOL_SOCKET, SO_ERROR) for s in (reset, disconnected)])

    @staticmethod
    def peer(t: Half) -> None:
        reset, _ = t.accept(), t.accept(v6=True)
        t.meet()
        abort(reset)


class sendfile_by_a_reset:
    """sendfile returns what it had sent, and the reset is not reported again."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s, file, size = t.connect(tight), os.memfd_create("file"), 1 << 21
        os.pwrite(file, pattern(size), 0)
        sender = Blocked(c.sendfile, s, file, None, size)
        t.meet()
        t.note("short, and as far as the file", 0 < sender.result() == os.lseek(file, 0, 1) < size)
        t.call("send", s.send, b"x", MSG_NOSIGNAL)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(tight)
        t.meet()
        abort(s)
