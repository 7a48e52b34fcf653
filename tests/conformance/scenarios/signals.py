"""Signals and thread cancellation during socket calls."""

import os
import signal
import struct
from ctypes import c_long
from select import EPOLLIN, POLLIN
from socket import MSG_NOSIGNAL, MSG_WAITALL, SO_RCVTIMEO, create_connection

from support.clib import buffer, build_handlers, c, c_recv
from support.constants import PORT, SUBJECT
from support.half import Half
from support.readiness import arrived, events, ready, watch
from support.results import outcome
from support.sockets import set_timeout, tight
from support.threads import cancelled
from support.transfer import pattern, to_end


class interrupted:
    """Without SA_RESTART, a handler makes each kind of blocking call fail with EINTR."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.accept()
        ep = watch(s, EPOLLIN)
        with t.ticking(restart=False):
            t.call("recv", c_recv, s)
            t.call("read", c.read, s, buffer(9), 9)
            t.call("accept", c.accept, t.listener, None, None)
            t.call("poll", c.poll, buffer(struct.pack("ihh", s.fileno(), POLLIN, 0)), 1, -1)
            t.call("epoll_wait", c.epoll_wait, ep, buffer(16), 1, -1)
        t.meet()
        t.note("afterwards", s.recv(9))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.connect()
        t.meet()
        s.send(b"fine")


class restarted:
    """With SA_RESTART recv and accept carry on, while epoll_wait and a recv with a timeout
    do not."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.accept()
        with t.ticking(restart=True):
            t.call("recv", c_recv, s)
            t.call("accept", lambda: c.accept(t.listener, None, None) > 0)
            t.call("epoll_wait", c.epoll_wait, watch(s, EPOLLIN), buffer(16), 1, 2000)
            set_timeout(s, SO_RCVTIMEO, 2)
            t.call("recv with a timeout", c_recv, s)
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.connect()
        t.note("handlers ran during recv", t.ticks(3))
        s.send(b"late")
        t.note("handlers ran during accept", t.ticks(3))
        with create_connection((SUBJECT, PORT)):
            t.meet()


class broken_pipe:
    """Writing to a closed peer raises SIGPIPE with EPIPE, unless MSG_NOSIGNAL is given."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        s = t.connect()
        t.note("FIN", s.recv(9))
        t.call("first send", s.send, b"x")
        t.note("reset", ready(s, 0))
        calls = {
            "MSG_NOSIGNAL": lambda: s.send(b"x", MSG_NOSIGNAL),
            "send": lambda: s.send(b"x"),
            "write": lambda: os.write(s.fileno(), b"x"),
        }
        for label, call in calls.items():
            result = outcome(call)
            t.note(f"{label}, signalled", (result, bool(signal.sigtimedwait([signal.SIGPIPE], 0))))

    @staticmethod
    def peer(t: Half) -> None:
        t.accept().close()


class mask_during_wait:
    """ppoll, pselect and epoll_pwait let a pending blocked signal in, then restore the mask."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        seen, nothing, second = [], bytes(128), struct.pack("ll", 1, 0)
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        s = t.udp()
        ep, fd = watch(s, EPOLLIN), s.fileno()
        for name, *args in (
            ("ppoll", buffer(struct.pack("ihh", fd, POLLIN, 0)), 1, second, nothing),
            (
                "pselect",
                fd + 1,
                buffer((1 << fd).to_bytes(128, "little")),
                None,
                None,
                second,
                nothing,
            ),
            ("epoll_pwait", ep, buffer(16), 1, 1000, nothing),
        ):
            os.kill(os.getpid(), signal.SIGUSR1)
            t.note("pending", signal.SIGUSR1 in signal.sigpending())
            t.call(name, getattr(c, name), *args)
            t.note(
                "blocked again, handlers run",
                (signal.SIGUSR1 in signal.pthread_sigmask(signal.SIG_BLOCK, []), len(seen)),
            )

    @staticmethod
    def peer(t: Half) -> None:
        t.udp()


class cancelled_threads:
    """pthread_cancel ends a thread blocked in recv or epoll_wait and leaves the socket usable."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep = watch(s, EPOLLIN)
        t.note("recv", cancelled(c_recv, s))
        t.note("epoll_wait", cancelled(c.epoll_wait, ep, buffer(16), 1, -1))
        s.send(b"ping")
        t.note("afterwards", (events(ep), s.recv(9)))
        s.close()
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(s.recv(9))
        t.note("ending", to_end(s))
        t.meet()


class jump_out_of_recv:
    """siglongjmp leaves a blocked recv, again and again, and the socket still works and closes."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        handlers, s = build_handlers(t.dir), t.connect()
        delays = (20, 100, 500, 20000)
        t.note("jumped", [handlers.recv_until_jump(s.fileno(), c_long(us)) for us in delays])
        s.send(b"ping")
        t.note("afterwards", s.recv(9))
        s.close()
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(s.recv(9))
        t.note("ending", to_end(s))
        t.meet()


class handler_sends_during_recv:
    """A handler sends on the socket whose recv it interrupted, and that recv gets the answer."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        handlers, s = build_handlers(t.dir), t.connect()
        t.note("received", handlers.recv_while_handler_sends(s.fileno()))

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(t.note("from the handler", s.recv(9)).upper())


class handlers_send_at_any_moment:
    """Handlers that land inside non-blocking calls can send, and each of their bytes arrives."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        handlers, s = build_handlers(t.dir), t.connect()
        sent = handlers.call_while_handlers_send(s.fileno(), 200)
        t.note("every call worked", sent >= 200)
        t.post("sent", sent)
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        data, ending = to_end(t.accept())
        t.note("all arrived, ending", (data == b"h" * int(t.wait("sent")), ending))


class interrupted_after_progress:
    """A handler cuts short a large send and a MSG_WAITALL recv, which return what they did."""

    ends = "closed"

    @staticmethod
    def subject(t: Half) -> None:
        s, data = t.connect(tight), pattern(1 << 21)
        arrived(s, 4)
        with t.ticking(restart=True):
            t.call("recv", c_recv, s, 100, MSG_WAITALL)
            sent = c.send(s, data, len(data), 0)
        t.note("sent a part", 0 < sent < len(data))
        t.post("filled", sent)
        s.close()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept(tight)
        s.send(b"part")
        t.expect_pattern(s)
