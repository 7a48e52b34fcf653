"""epoll, poll and select."""

import os
import select
import struct
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDHUP, POLLIN, POLLPRI
from socket import IPPROTO_TCP, SHUT_WR, TCP_NODELAY

from support.clib import buffer, c
from support.constants import QUIET
from support.half import Half
from support.readiness import arrived, events, mask, ready, state, watch
from support.results import outcome, show, timed
from support.sockets import option, tight
from support.threads import Blocked
from support.transfer import fill, to_end


def send_when_asked(t: Half, *messages: bytes) -> None:
    s = t.accept(option(IPPROTO_TCP, TCP_NODELAY))
    for message in messages:
        t.meet()
        s.send(message)
    t.meet()


class edge_triggered:
    """EPOLLET reports each arrival once, even when earlier data is still unread."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep = watch(s, EPOLLIN | EPOLLET)
        t.note("idle", events(ep, 0))
        t.meet()
        t.note("first arrival", events(ep))
        t.note("no news", events(ep, QUIET))
        s.recv(2)
        t.note("after a partial read", events(ep, 0))
        t.meet()
        t.note("second arrival", events(ep))
        t.note("data", s.recv(99))
        t.note("drained", events(ep, 0))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        send_when_asked(t, b"first", b"second")


class writable_edge:
    """A full socket is not writable, and draining it gives an EPOLLOUT edge, listed once."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect(tight)
        ep = watch(s, EPOLLOUT | EPOLLET)
        t.note("when added", events(ep))
        size = fill(s)
        t.note("full", (state(s), events(ep, QUIET)))
        t.post("filled", size)
        t.note("drained", events(ep))
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        t.expect_pattern(t.accept(tight))


class oneshot:
    """EPOLLONESHOT stays silent after one report until EPOLL_CTL_MOD arms it again."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep = watch(s, EPOLLIN | EPOLLONESHOT)
        t.meet()
        t.note("first", events(ep))
        t.meet()
        arrived(s, 6)
        t.note("disarmed", events(ep, QUIET))
        t.call("add again", ep.register, s, EPOLLIN)
        ep.modify(s, EPOLLIN | EPOLLOUT | EPOLLONESHOT)
        t.note("armed, then spent", (events(ep, 0), events(ep, 0)))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        send_when_asked(t, b"one", b"two")


class nested_and_plural:
    """A socket may be in two epoll sets, and a set is itself readable to epoll, poll and select."""

    ends = "epoll"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        inner, second = watch(s, EPOLLIN), watch(s, EPOLLIN)
        outer = watch(inner, EPOLLIN)
        t.note("idle", (events(outer, 0), ready(inner, POLLIN, 0)))
        t.call("a cycle", inner.register, outer, EPOLLIN)
        waiter = Blocked(events, outer)
        t.meet()
        t.note("outer", waiter.result())
        t.note("poll, select", (ready(inner, POLLIN, 0), len(select.select([inner], [], [], 0)[0])))
        t.note("inner, second", (events(inner, 0), events(second, 0)))
        s.recv(99)
        t.note("drained", (events(outer, 0), events(inner, 0), events(second, 0)))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        send_when_asked(t, b"news")


class hangup_and_removal:
    """FIN gives RDHUP, HUP comes unasked once both sides end, and only the last close
    leaves the set."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep = watch(s, EPOLLIN | EPOLLRDHUP)
        t.note("poll for nothing", ready(s, 0, 0))
        t.meet()
        t.note("after FIN", events(ep))
        t.note("poll for nothing", ready(s, 0, 0))
        s.shutdown(SHUT_WR)
        t.note("both ends shut", (events(ep), ready(s, 0, 0)))
        copy, fd = s.dup(), s.fileno()
        s.close()
        t.note("closed, but a copy lives", (events(ep, 0), ready(fd, POLLIN, 0)))
        copy.close()
        t.note("all closed", events(ep, 0))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.meet()
        s.shutdown(SHUT_WR)
        t.note("ending", to_end(s))


class mixed_with_other_files:
    """Sockets, pipes and eventfds wake the same wait, take turns at maxevents=1, and time
    out on time."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s, (r, w), counter = t.connect(), os.pipe(), os.eventfd(0)
        names = {s.fileno(): "socket", r: "pipe", counter: "eventfd"}
        ep = select.epoll()
        for fd in names:
            ep.register(fd, EPOLLIN)
        t.note("epoll timeout", timed(0.04, ep.poll, 0.04))
        t.note("select timeout", timed(0.04, select.select, list(names), [], [], 0.04))
        t.call("no room for events", c.epoll_wait, ep, buffer(16), 0, 0)
        waiter = Blocked(ep.poll)
        os.eventfd_write(counter, 1)
        t.note("woken by", [names[fd] for fd, _ in waiter.result()])
        os.write(w, b"x")
        t.meet()
        ready(s)
        t.note("three waits of one", sorted(names[ep.poll(0, 1)[0][0]] for _ in range(3)))
        t.note(
            "select",
            [
                [names[fd] for fd in fds]
                for fds in select.select(list(names), [s.fileno()], list(names), 0)
            ],
        )
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        send_when_asked(t, b"news")


class added_and_removed_per_request:
    """As redis-benchmark does it: the socket joins and leaves the set twice for each request."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s, ep, seen = t.connect(), select.epoll(), set()
        s.setblocking(False)
        for _ in range(100):
            ep.register(s, EPOLLOUT)
            writable = events(ep)
            s.send(b"ping")
            ep.modify(s, EPOLLIN)
            ep.unregister(s)
            absent = events(ep, 0)
            ep.register(s, EPOLLIN)
            seen.add(show((writable, absent, events(ep), s.recv(9))))
            ep.unregister(s)
        t.note("every request", sorted(seen))
        t.note("while absent", (outcome(ep.modify, s, EPOLLIN), outcome(ep.unregister, s)))
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        while request := s.recv(9):
            s.send(request)


class normal_and_band_events:
    """poll answers with POLLRDNORM, POLLWRNORM and POLLWRBAND, for each entry of a descriptor."""

    ends = "accelerated", "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        asked = (
            select.POLLRDNORM,
            select.POLLWRNORM | select.POLLWRBAND,
            select.POLLRDBAND | POLLPRI,
            0x7FFF,
        )
        for s in (t.udp(), t.connect()):
            ready(s)
            entries = [(s.fileno(), want) for want in asked] + [(-1, POLLIN), (999, POLLIN)]
            array = buffer(b"".join(struct.pack("ihh", *entry, -1) for entry in entries))
            t.call("ready entries", c.poll, array, len(entries), 0)
            t.note("events", [mask(bits) for (bits,) in struct.iter_unpack("6xH", array.raw[:-1])])
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        sockets = (t.udp(), t.accept())
        for s in sockets:
            s.send(b"news")
        t.meet()
