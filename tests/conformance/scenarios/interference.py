"""Threads and processes that get in each other's way, or run short of something."""

import os
import resource
import signal
import threading
import time
from select import EPOLLIN, EPOLLONESHOT, epoll
from socket import SHUT_WR, create_connection, inet_aton, socket

from support.clib import build_handlers, c
from support.constants import PEER, PORT, QUIET, SUBJECT
from support.half import Half
from support.processes import gone, reap
from support.readiness import arrived, events, watch
from support.results import outcome, until
from support.sockets import listener
from support.threads import Blocked
from support.transfer import exactly, to_end

CLOSE_RANGE_UNSHARE = 2


def echo(s: socket) -> None:
    while data := s.recv(100):
        s.sendall(data)


def ask(t: Half, s: socket) -> None:
    s.sendall(b"still there")
    t.note("echo", exactly(s, 11))


class cancellation_of_each_kind:
    """A thread is cancelled asynchronously, while cancellation is disabled, with a clean-up handler
    that waits, and before a call that is no cancellation point."""

    ends = "namespace"

    @staticmethod
    def subject(t: Half) -> None:
        threads = build_handlers(t.dir, "pthreads")
        s = t.connect()
        t.note("poll in a clean-up handler", threads.cancel_with_clean_up(s.fileno()))
        t.note("asynchronous", threads.cancel_asynchronously(s.fileno()))
        t.note("disabled at first", threads.cancel_while_disabled(s.fileno()))
        t.note("pending during unshare", threads.cancel_before_unshare(s.fileno()))
        ask(t, s)

    @staticmethod
    def peer(t: Half) -> None:
        echo(t.accept())


class thread_in_a_cloned_child:
    """A child from the clone system call may start threads that use old and new sockets."""

    ends = "inherited"

    @staticmethod
    def subject(t: Half) -> None:
        threads = build_handlers(t.dir, "pthreads")
        s = t.connect()
        t.note("status", threads.thread_in_bare_child(s.fileno()))
        t.note("flags of a spent handler", threads.flags_after_one_shot())

    @staticmethod
    def peer(t: Half) -> None:
        t.note("stream", to_end(t.accept()))


class named_while_the_peer_closes:
    """getpeername never fails while a FIN arrives."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        threads = build_handlers(t.dir, "pthreads")
        s = t.connect()
        t.post("asking")
        t.note("failures", threads.nameless_moments(s.fileno()))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.wait("asking")
        time.sleep(QUIET)
        s.shutdown(SHUT_WR)
        t.meet()


class heir_of_an_event_loop:
    """A child carries on with its parent's epoll set, forked while the socket was readable."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep, parent = watch(s, EPOLLIN), os.getpid()
        s.send(b"early")
        arrived(s, 5)
        t.account()
        if os.fork():
            return
        until(lambda: gone(parent))
        t.note("left by the parent", (events(ep), s.recv(9)))
        t.warm(s)
        s.send(b"late")
        t.note("afterwards", events(ep))
        s.recv(9)
        t.account()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.send(s.recv(9))
        echo(t.warm(s))


class glance_at_an_inherited_set:
    """A child's first epoll_wait, with no timeout, sees what was readable at the fork."""

    ends = "shared or epoll"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep = watch(s, EPOLLIN)
        s.send(b"early")
        arrived(s, 5)
        t.note("status", reap(t.fork(lambda: t.note("child", events(ep, 0)))))
        t.note("parent", (events(ep, 0), s.recv(9)))

    @staticmethod
    def peer(t: Half) -> None:
        echo(t.accept())


class orphan_of_a_killed_event_loop:
    """An inherited epoll set still reports its members after the parent is killed."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        ep, parent = watch(s, EPOLLIN), os.getpid()
        s.send(b"early")
        t.will_end(128 + signal.SIGKILL)
        if os.fork():
            os.kill(parent, signal.SIGKILL)
        until(lambda: gone(parent))
        t.note("orphan", (events(ep), s.recv(9)))

    @staticmethod
    def peer(t: Half) -> None:
        echo(t.accept())


class oneshot_among_workers:
    """With EPOLLONESHOT, no two threads are ever given the same socket at once."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        t.accept()
        ep, busy, clashes, ended = epoll(), threading.Lock(), [], threading.Event()
        s = t.listener.accept()[0]
        arrived(s, 200)
        ep.register(s, EPOLLIN | EPOLLONESHOT)

        def work() -> None:
            while not ended.is_set():
                if not ep.poll(QUIET):
                    continue
                if not busy.acquire(blocking=False):
                    clashes.append(1)
                    continue
                last = s.recv(1) == b"!"
                time.sleep(0.001)
                busy.release()
                if last:
                    ended.set()
                else:
                    ep.modify(s, EPOLLIN | EPOLLONESHOT)

        workers = [threading.Thread(target=work) for _ in range(3)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        t.note("clashes", len(clashes))
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        t.connect()
        with create_connection((SUBJECT, PORT)) as s:
            s.sendall(b"." * 199 + b"!")
            t.meet()


class high_numbers_taken_under_a_sleeper:
    """dup2 onto every number near the limit leaves another thread's recv able to wake."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        s = t.connect()
        reader, silent = Blocked(s.recv, 9), os.pipe()[0]
        for number in range(255, 180, -1):
            os.dup2(silent, number)
        t.meet()
        t.note("received", reader.result())
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        t.meet()
        s.send(b"wake up")
        t.meet()


class out_of_descriptors:
    """With no descriptor to spare, a connection still waits, talks and closes cleanly."""

    ends = "closing"

    @staticmethod
    def subject(t: Half) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        s, spare = t.connect(), []
        while isinstance(fd := outcome(os.dup, 0), int):
            spare.append(fd)
        s.sendall(b"x" * 50000)
        echoed = len(exactly(s, 50000))
        s.sendall(b"last")
        s.shutdown(SHUT_WR)
        rest = to_end(s)
        os.close(spare.pop())
        t.note("refusal, echoed, rest", (fd, echoed, rest))

    @staticmethod
    def peer(t: Half) -> None:
        with t.accept() as s:
            echo(s)


class table_of_its_own:
    """After close_range with CLOSE_RANGE_UNSHARE, a close still ends the connection."""

    ends = "namespace"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        c.close_range(900, 900, CLOSE_RANGE_UNSHARE)
        ask(t, s)
        s.close()
        t.meet()

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        echo(s)
        t.meet()


class no_descriptors_allowed:
    """A sandbox sets RLIMIT_NOFILE to 0, and a blocking recv still waits for its data."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        s = t.connect()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        s.send(b"ready")
        received = outcome(s.recv, 9)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        t.note("received", received)

    @staticmethod
    def peer(t: Half) -> None:
        s = t.accept()
        s.recv(9)
        time.sleep(QUIET)
        s.send(b"late")


class coroutine_with_little_stack:
    """A coroutine with 16 KiB of stack opens, uses and closes the process's first connection."""

    ends = "accelerated"

    @staticmethod
    def subject(t: Half) -> None:
        threads = build_handlers(t.dir, "pthreads")
        t.meet()
        t.note("round trips", threads.converse_on_a_small_stack(inet_aton(PEER), PORT))
        t.udp()

    @staticmethod
    def peer(t: Half) -> None:
        door = listener(PEER)
        t.meet()
        echo(door.accept()[0])
        t.udp()
