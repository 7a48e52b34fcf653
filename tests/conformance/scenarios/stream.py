"""TCP: reading, writing, opening and closing."""

import ctypes
import errno
import os
from ctypes import byref, c_int
from select import EPOLLRDHUP, POLLOUT, POLLPRI, POLLRDHUP
from socket import (
    AF_INET,
    IP_TTL,
    IPPROTO_IP,
    IPPROTO_IPV6,
    IPPROTO_TCP,
    IPV6_V6ONLY,
    MSG_DONTWAIT,
    MSG_NOSIGNAL,
    MSG_OOB,
    MSG_PEEK,
    MSG_TRUNC,
    MSG_WAITALL,
    SHUT_RDWR,
    SHUT_WR,
    SO_ACCEPTCONN,
    SO_KEEPALIVE,
    SO_RCVTIMEO,
    SOCK_NONBLOCK,
    SOCK_STREAM,
    SOL_SOCKET,
    TCP_NODELAY,
    create_connection,
    socket,
)

from support.clib import buffer, c, c_recv
from support.constants import PEER, PORT, SUBJECT
from support.half import Half
from support.messages import Batch
from support.readiness import arrived, events, pending, ready, state, watch
from support.results import outcome, timed
from support.sockets import abort, listener, option, set_timeout, so_error, tight
from support.threads import Blocked
from support.transfer import exactly, fill, pattern, to_end


class peek_and_count:
    """MSG_PEEK, MSG_TRUNC and FIONREAD agree on what is queued; success leaves errno alone."""

    ends = "unusual_call"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        t.call("count when empty", pending, s)
        t.call("read when empty", s.recv, 9, MSG_DONTWAIT)
        t.meet()
        arrived(s, 12)
        t.call("peek 4", s.recv, 4, MSG_PEEK)
        t.call("peek across segments", s.recv, 99, MSG_PEEK | MSG_DONTWAIT)
        t.call("count", pending, s)
        ctypes.set_errno(errno.EDOM)
        t.note("read 3, then errno", (outcome(c_recv, s, 3, MSG_DONTWAIT), ctypes.get_errno()))
        t.call("discard 2", c.recv, s, None, 2, MSG_TRUNC | MSG_DONTWAIT)
        t.call("the rest", s.recv, 99, MSG_DONTWAIT)
        t.call("count", pending, s)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(option(IPPROTO_TCP, TCP_NODELAY))
        t.meet()
        s.send(b"first,")
        s.send(b"second")
        t.meet()


class waitall_and_timeouts:
    """MSG_WAITALL waits for every byte, but comes back short on SO_RCVTIMEO or end of stream."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        reader = Blocked(s.recv, 100000, MSG_WAITALL)
        t.meet()
        t.note("whole", reader.result())
        arrived(s, 5)
        set_timeout(s, SO_RCVTIMEO, 0.06)
        t.note("short by timeout", timed(0.06, s.recv, 50, MSG_WAITALL))
        t.note("nothing by timeout", timed(0.06, s.recv, 50))
        set_timeout(s, SO_RCVTIMEO, 0)
        t.meet()
        t.call("short by end", s.recv, 50, MSG_WAITALL)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.meet()
        s.sendall(pattern(100005))
        t.meet()
        s.send(b"tail")
        s.close()


class half_close:
    """After SHUT_WR with a full send buffer, all data and then FIN go out and reading goes on."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight)
        size = fill(s)
        t.call("shutdown", s.shutdown, SHUT_WR)
        t.call("send", s.send, b"x")
        t.note("state", state(s))
        t.post("filled", size)
        t.note("reply", to_end(s))
        t.note("state", state(s))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(tight)
        t.expect_pattern(s)
        s.sendall(pattern(5000))
        s.close()


class linger_zero_resets:
    """Closing with SO_LINGER at zero resets the connection instead of finishing it."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        t.call("close", abort, s)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.note("ending", to_end(s))
        t.meet()


def send_and_reset(t: Half) -> None:
    s = t.accept()
    t.meet()
    s.send(b"last")
    t.meet()
    abort(s)


class reset_in_the_middle_of_a_batch:
    """recvmmsg returns the messages that came before a reset, and the next call reports it."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s, batch = t.connect(), Batch([bytes(4)] * 3)
        t.meet()
        arrived(s, 4)
        reader = Blocked(c.recvmmsg, s, batch.headers, 3, 0, None)
        t.meet()
        t.note("messages", reader.result())
        for _ in range(2):
            t.call("recv", s.recv, 99)

    peer = staticmethod(send_and_reset)


class reset_by_peer:
    """A reset wakes epoll with the kernel's mask and is reported once, after the queued data."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep = watch(s, EPOLLRDHUP)
        t.meet()
        arrived(s, 4)
        waiter = Blocked(events, ep)
        t.meet()
        t.note("woken with", waiter.result())
        t.note("state", state(s))
        for _ in range(3):
            t.call("recv", s.recv, 99)
        t.note("state", state(s))
        t.call("send", s.send, b"x")
        t.call("getpeername", s.getpeername)
        t.call("shutdown", s.shutdown, SHUT_RDWR)

    peer = staticmethod(send_and_reset)


class connect_refused_then_retried:
    """A non-blocking connect reports refusal through poll and SO_ERROR; the socket can try
    again."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK)
        t.call("connect", s.connect, (PEER, PORT))
        t.note("poll", ready(s, POLLOUT))
        t.note("SO_ERROR twice", (so_error(s), so_error(s)))
        t.call("connect after refusal", s.connect, (PEER, PORT))
        t.meet()
        t.meet()
        t.call("connect to a listener", s.connect, (PEER, PORT))
        t.note("poll, SO_ERROR", (ready(s, POLLOUT), so_error(s)))
        t.call("connect again", s.connect, (PEER, PORT))
        s.setblocking(True)
        t.warm(s)
        t.call("connect once more", s.connect, (PEER, PORT))
        t.note("names", (s.getsockname()[0], s.getpeername()))
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        t.meet()
        t.note("ending", to_end(t.accept()))


class accept_flags_and_inheritance:
    """accept4 flags go to the new socket, options are inherited, and short addresses are cut."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        options = (
            (IPPROTO_TCP, TCP_NODELAY, 1),
            (IPPROTO_IP, IP_TTL, 33),
            (SOL_SOCKET, SO_KEEPALIVE, 1),
        )
        warmed = t.accept(*(option(*o) for o in options))
        t.call("listen again", t.listener.listen, 4)
        t.meet()
        s = socket(fileno=c.accept4(t.listener, None, None, SOCK_NONBLOCK))
        for name, x in (("warmed", warmed), ("new", s), ("listener", t.listener)):
            t.note(
                f"{name}: blocking, inheritable, listening, options",
                (
                    os.get_blocking(x.fileno()),
                    x.get_inheritable(),
                    x.getsockopt(SOL_SOCKET, SO_ACCEPTCONN),
                    [x.getsockopt(*o[:2]) for o in options],
                ),
            )
        space, size = buffer(b"." * 12, 12), c_int(6)
        c.getsockname(warmed, space, byref(size))
        t.note("address in 6 bytes", (space.raw, size.value))
        t.call("unknown option level", warmed.getsockopt, 9999, 1)
        acceptor = Blocked(t.listener.accept)
        t.listener.shutdown(SHUT_RDWR)
        t.note("accept woken by shutdown", acceptor.result())
        t.meet()
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        t.connect()
        t.meet()
        with create_connection((SUBJECT, PORT)):
            t.meet()
            t.call("connect after shutdown", socket().connect, (SUBJECT, PORT))
            t.meet()


class dual_stack_and_local_clients:
    """One IPv6 wildcard listener serves IPv4 and IPv6 from the wire, and clients on its own
    host."""

    ends = "accelerated", "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        door = listener("::", option(IPPROTO_IPV6, IPV6_V6ONLY, 0))
        for _ in range(2):
            t.meet()
            s, address = door.accept()
            t.warm(s)
            t.note("remote", (address[0], s.getpeername()[0], s.getsockname()))
        for host in (SUBJECT, "127.0.0.1"):
            client = create_connection((host, PORT))
            s, address = door.accept()
            client.send(b"near")
            t.note("local", (address[0], s.recv(9)))

    @staticmethod
    def peer(t: Half) -> None:
        t.connect()
        t.connect(v6=True)


class vectors_sendfile_splice:
    """writev with empty pieces, sendfile and splice keep one byte order in both directions."""

    ends = "splice"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        fd = s.fileno()
        source = os.open(f"{t.dir}/source", os.O_RDWR | os.O_CREAT)
        os.write(source, pattern(70000))
        os.lseek(source, 100, os.SEEK_SET)
        r, w = os.pipe()
        t.call("writev", os.writev, fd, [b"", b"ab", b"", b"", b"cd", b""])
        t.call("sendfile at an offset", os.sendfile, fd, source, 60000, 20000)
        t.call("sendfile at the cursor", os.sendfile, fd, source, None, 3000)
        t.note("cursor", os.lseek(source, 0, os.SEEK_CUR))
        os.write(w, b"piped")
        t.call("splice out", os.splice, r, fd, 99)
        s.send(b"end")
        s.shutdown(SHUT_WR)
        arrived(s, 10)
        t.call("splice in", os.splice, fd, w, 4)
        t.note("pipe holds", os.read(r, 99))
        pieces = [bytearray(2), bytearray(0), bytearray(6)]
        t.note("readv", (os.readv(fd, pieces), pieces))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.note("stream", to_end(s))
        s.send(b"0123456789")


class urgent_data:
    """An urgent byte raises POLLPRI, leaves the stream and stops a read, in both directions."""

    ends = "urgent_data", "urgent_data"

    @staticmethod
    def send(s: socket) -> None:
        s.send(b"before")
        s.send(b"!", MSG_OOB)
        s.send(b"after")
        s.shutdown(SHUT_WR)

    @staticmethod
    def receive(t: Half, s: socket) -> None:
        ready(s, POLLRDHUP)
        t.note("poll", ready(s, POLLPRI, 0))
        t.note("up to the mark", (c.sockatmark(s), s.recv(99), c.sockatmark(s)))
        t.note("urgent, twice", [outcome(s.recv, 9, MSG_OOB) for _ in range(2)])
        t.note("the rest", to_end(s))

    @staticmethod
    def subject(t: Half) -> None:
        receiving, sending = t.connect(), t.connect(v6=True)
        t.call("none yet", sending.recv, 9, MSG_OOB)
        urgent_data.send(sending)
        urgent_data.receive(t, receiving)

    @staticmethod
    def peer(t: Half) -> None:
        sending, receiving = t.accept(), t.accept(v6=True)
        urgent_data.send(sending)
        urgent_data.receive(t, receiving)


class close_with_unread_data:
    """Closing with data unread resets the connection."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(mapped=True)
        arrived(s, 6)
        t.note("read some", s.recv(2))
        s.close()
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(b"unread")
        t.note("ending", to_end(s))
        t.meet()


class addresses_mean_nothing:
    """sendto ignores its address, even garbage, and recvfrom and recvmsg report none."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        t.call("elsewhere", s.sendto, b"a", ("10.77.0.9", 9))
        t.call("garbage", c.sendto, s, b"b", 1, MSG_NOSIGNAL, b"\xa5" * 16, 16)
        arrived(s, 2)
        address, size = buffer(b"." * 16, 16), c_int(16)
        t.note(
            "recvfrom",
            (c.recvfrom(s, buffer(1), 1, 0, address, byref(size)), address.raw, size.value),
        )
        t.call("recvmsg", s.recvmsg, 9, 64)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(t.note("got", exactly(s, 2)))


class vector_and_batch_variants:
    """preadv2, pwritev2, sendmmsg and recvmmsg work on a stream, but not at an offset."""

    ends = "unusual_call"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        fd, space = s.fileno(), bytearray(3)
        t.call("RWF_NOWAIT when empty", os.preadv, fd, [space], -1, os.RWF_NOWAIT)
        t.call("pwritev2", os.pwritev, fd, [b"ab", b"cd"], -1)
        t.note("at an offset", (outcome(os.pwritev, fd, [b"x"], 0), outcome(os.pread, fd, 1, 0)))
        out, back = Batch([b"efg", b"", b"hij"]), Batch([bytes(4)] * 3)
        t.call("sendmmsg", c.sendmmsg, s, out.headers, 3, 0)
        arrived(s, 10)
        t.note("preadv2", (os.preadv(fd, [space], -1), space))
        t.note("recvmmsg", back.results(c.recvmmsg(s, back.headers, 3, MSG_DONTWAIT, None)))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(t.note("got", exactly(s, 10)))
        t.meet()
