/* Calls for callgrind to count. Each is made by a function named measured_*, and each round ends in
 * a dump named for its phase.
 *
 *   counted udp|tcp ROUNDS ADDRESS PORT          send and recv against an echo server
 *   counted udp|tcp ROUNDS ADDRESS PORT frozen   the same, with Shunt's clock stopped
 *   counted udp|tcp ROUNDS ADDRESS PORT silent   the same pace, with no message
 *   counted udp|tcp ROUNDS ADDRESS PORT frozen|running IPV6-ADDRESS STYLE...
 *                                                the calls of styles.h, with a phase for each style
 *   counted foreign ROUNDS                       calls on descriptors that are not network sockets
 */
#include "probe.h"
#include "styles.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <valgrind/callgrind.h>

enum { WARM_UP = 40, PAUSE = 3 * MILLISECOND };

static char out[MESSAGE], in[MESSAGE];
static bool is_counting;

/* What Shunt's monotonic clock shows once it is stopped, in nanoseconds, or 0 while it runs. */
static _Atomic int64_t frozen_at;
static atomic_bool clock_is_replaced;

/* Its instructions count as Shunt's, so the library is looked up only once. */
static bool is_in_shunt(void *code) {
    static void *_Atomic start, *_Atomic end;
    struct dl_find_object found;
    if (!end && !_dl_find_object(code, &found) &&
        strstr(found.dlfo_link_map->l_name, "/libshunt.so")) {
        start = found.dlfo_map_start;
        end = found.dlfo_map_end;
    }
    return code < end && code >= start;
}

/* Valgrind hides the vDSO, so rustix reads the clock in a function of its own. Valgrind calls this
 * in that function's place: "Za" is its wildcard, and NONE is any library without a soname. That
 * includes the stand-in, whose card keeps the real time. */
int I_REPLACE_SONAME_FNNAME_ZZ(NONE, Zaclock_gettime_via_syscallZa)(clockid_t clock,
                                                                    struct timespec *time) {
    if (clock != CLOCK_MONOTONIC || !is_in_shunt(__builtin_return_address(0)))
        return clock_gettime(clock, time);
    clock_is_replaced = true;
    if (!frozen_at)
        return clock_gettime(clock, time);
    *time = (struct timespec){frozen_at / SECOND, frozen_at % SECOND};
    return 0;
}

/* From here on no timer falls due, and the service thread never finds that the program has
 * neglected its rings. So what a call costs does not depend on how long the rounds take. */
static void freeze_clock(int fd) {
    if (!clock_is_replaced)
        errx(1, "valgrind did not find the function with which libshunt.so reads the clock");
    frozen_at = now();
    /* Shunt extrapolates up to 100 ms from each reading, with the processor's counter. These calls
     * take its time to that limit, from the last real reading and then from the frozen one. */
    while (now() < frozen_at + 300 * MILLISECOND)
        recv(fd, in, MESSAGE, MSG_DONTWAIT);
}

MEASURED void measured_send(int fd) { send_message(fd, out); }

MEASURED bool measured_recv(int fd) { return recv(fd, in, MESSAGE, 0) == MESSAGE; }

/* Shows that system calls and allocations are seen when there are some. */
MEASURED void measured_socket(void) { close(open_socket(SOCK_DGRAM)); }

/* Other threads are counted throughout, and this one only within the measured functions. */
static void start_counting(void) {
    CALLGRIND_START_INSTRUMENTATION;
    CALLGRIND_TOGGLE_COLLECT;
    is_counting = true;
}

/* Dumping is slow, so it is done within the pause, where it does not delay the next call. */
__attribute__((noipa)) static void pause_after(const char *phase) {
    int64_t end = now() + PAUSE;
    struct timespec until = {end / SECOND, end % SECOND};
    CALLGRIND_DUMP_STATS_AT(phase);
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}

/* The reply arrives during the pause, so no waiting is counted. A recv that finds nothing yet is
 * dumped in a phase of its own. */
static void echo_rounds(int fd, int rounds, const char *phase) {
    for (int round = 0; round < rounds; round++) {
        memset(out, round, MESSAGE);
        measured_send(fd);
        for (pause_after(phase); !measured_recv(fd); pause_after("too-soon"))
            if (errno != EAGAIN)
                err(1, "recv");
        if (memcmp(in, out, MESSAGE))
            errx(1, "the echo differs");
    }
}

static void count_messages(int fd, int rounds, const char *mode) {
    bool silent = is(mode, "silent");
    for (int round = 0; round < WARM_UP; round++)
        exchange(fd, 0);
    check(fcntl(fd, F_SETFL, O_NONBLOCK), "fcntl");
    if (is(mode, "frozen"))
        freeze_clock(fd);
    start_counting();
    int64_t start = now();
    echo_rounds(fd, WARM_UP, "warm-up");
    echo_rounds(fd, silent ? 0 : rounds, "traffic");
    for (int round = 0; silent && round < rounds; round++) {
        pause_after("silence");
        measured_recv(fd);
    }
    pause_after("end");
    report("seconds", (double)(now() - start) / SECOND);
    measured_socket();
    pause_after("control");
}

static void await_acknowledgement(void) {
    int unacknowledged;
    for (int64_t end = now() + 20L * SECOND; now() < end; usleep(1000))
        if (check(ioctl(line, TIOCOUTQ, &unacknowledged), "ioctl") == 0 && unacknowledged == 0)
            return;
    errx(1, "the request is not acknowledged");
}

/* A round whose echo is late is dumped in a phase of its own, and later pauses are longer. */
static void count_style(const struct style *style, const char *name, int rounds) {
    enum { UNCOUNTED = 10, LONGEST_PAUSE = 100 * MILLISECOND, MOST_LATE = 200 };
    int pause = PAUSE, whole = length * style->messages, late = 0;
    /* How often the server's kernel acknowledges a long request depends on timing. For a count that
     * is always the same, those acknowledgements are taken in before the echo is let go. */
    bool is_held = frozen_at && length == LONGEST_MESSAGE;
    for (int round = -UNCOUNTED; round < rounds;) {
        prepare_request(round, is_held);
        if (style->send() != whole)
            err(1, "%s: send", name);
        usleep(pause / MICROSECOND);
        if (is_held) {
            await_acknowledgement();
            check(send(line, out, 1, 0), "send");
            usleep(pause / MICROSECOND);
        }
        long got = style->receive();
        const char *phase = got != whole ? "too-soon" : round < 0 ? "warm-up" : name;
        if (is_counting)
            CALLGRIND_DUMP_STATS_AT(phase);
        finish_echo(style, got < 0 ? 0 : got);
        if (got == whole)
            round++;
        else if (++late == MOST_LATE)
            errx(1, "%s: the echoes keep coming late", name);
        else if (pause < LONGEST_PAUSE)
            pause += pause / 4;
    }
}

/* For IPv4 and IPv6, the server and the sockets that have been opened to it. */
static struct {
    struct any_endpoint server;
    int lines[MANY];
} families[2];

/* Returns a non-blocking socket that has had its first exchanges with the server. */
static int open_line(int kind, enum line_kind line_kind) {
    /* The first socket's exchanges also cover the opening of the ring. */
    int rounds = line ? 5 : 2 * WARM_UP;
    bool is_ipv6 = server.address.sin6_family == AF_INET6;
    line = open_socket_of(server.address.sin6_family, kind);
    /* With so many default buffers, Shunt would move every flow to a deeper ring during the run. */
    if (kind == SOCK_DGRAM)
        set_option(line, SOL_SOCKET, SO_RCVBUF, LONGEST_MESSAGE);
    if (line_kind == CONNECTED)
        check(connect(line, (struct sockaddr *)&server.address, server.len), "connect");
    else if (line_kind == WITH_PKTINFO)
        set_option(line, is_ipv6 ? SOL_IPV6 : SOL_IP, is_ipv6 ? IPV6_RECVPKTINFO : IP_PKTINFO, 1);
    else if (line_kind == WITH_TIMESTAMP)
        set_option(line, SOL_SOCKET, SO_TIMESTAMPNS, 1);
    length = MESSAGE;
    for (int round = 0; round < rounds; round++) {
        prepare_request(round, false);
        check(line_kind == CONNECTED ? measured_write() : measured_sendto(), "send");
        usleep(PAUSE / MICROSECOND);
        check(recv(line, reply, length, MSG_WAITALL), "recv");
    }
    check(fcntl(line, F_SETFL, O_NONBLOCK), "fcntl");
    return line;
}

static void use_style(const char *name, int kind, int rounds) {
    const struct style *style = style_named(name);
    int *lines = families[is_for_ipv6(name)].lines, count = style->line_kind == MANY ? BATCH : 1;
    int *used = style->line_kind == MANY ? many : &lines[kind == SOCK_DGRAM ? style->line_kind : 0];
    server = families[is_for_ipv6(name)].server;
    if (!lines[CONNECTED])
        lines[CONNECTED] = open_line(kind, CONNECTED);
    for (int index = 0; index < count; index++) {
        struct epoll_event event = {EPOLLIN, {.u32 = index}};
        if (!used[index])
            used[index] = open_line(kind, count == 1 ? style->line_kind : CONNECTED);
        if (style->is_in_set)
            check(epoll_ctl(line_set, EPOLL_CTL_ADD, used[index], &event), "epoll_ctl");
    }
    prepare_controls(lines[CONNECTED]);
    line = *used;
    length = style->length;
    count_style(style, name, rounds);
    for (int index = 0; index < count && style->is_in_set; index++)
        check(epoll_ctl(line_set, EPOLL_CTL_DEL, used[index], NULL), "epoll_ctl");
}

static void count_styles(int kind, int rounds, const char *mode, char **names) {
    line_set = check(epoll_create1(0), "epoll_create1");
    /* Shunt fits its buffers to a socket's traffic, and does some of that on a timer. */
    for (char **name = names; *name; name++)
        use_style(*name, kind, WARM_UP / 2);
    if (is(mode, "frozen"))
        freeze_clock(line);
    start_counting();
    for (char **name = names; *name; name++)
        use_style(*name, kind, rounds);
}

static int pair[2], set, copy;
static struct iovec vector = {in, MESSAGE};
static struct msghdr header = {.msg_iov = &vector, .msg_iovlen = 1};
static struct pollfd entry = {.events = POLLOUT};
static struct epoll_event event = {.events = EPOLLOUT};

#define FOREIGN_CALLS(X)                                                                           \
    X(write, write(pair[0], out, MESSAGE))                                                         \
    X(read, read(pair[1], in, MESSAGE))                                                            \
    X(send, send(pair[0], out, MESSAGE, 0))                                                        \
    X(recv, recv(pair[1], in, MESSAGE, 0))                                                         \
    X(sendto, sendto(pair[0], out, MESSAGE, 0, NULL, 0))                                           \
    X(recvfrom, recvfrom(pair[1], in, MESSAGE, 0, NULL, NULL))                                     \
    X(writev, writev(pair[0], &vector, 1))                                                         \
    X(readv, readv(pair[1], &vector, 1))                                                           \
    X(sendmsg, sendmsg(pair[0], &header, 0))                                                       \
    X(recvmsg, recvmsg(pair[1], &header, 0))                                                       \
    X(fcntl, fcntl(pair[0], F_GETFL))                                                              \
    X(ioctl, ioctl(pair[0], FIONREAD, in))                                                         \
    X(getsockopt, getsockopt(pair[0], SOL_SOCKET, SO_TYPE, in, &(socklen_t){4}))                   \
    X(setsockopt, setsockopt(pair[0], SOL_SOCKET, SO_PASSCRED, out, 4))                            \
    X(poll, poll(&entry, 1, 0))                                                                    \
    X(epoll_ctl, epoll_ctl(set, EPOLL_CTL_MOD, pair[0], &event))                                   \
    X(epoll_wait, epoll_wait(set, &event, 1, 0))                                                   \
    X(dup, copy = dup(pair[0]))                                                                    \
    X(close, close(copy))

#define DEFINE(name, call)                                                                         \
    MEASURED void measured_foreign_##name(void) { check(call, #name); }
FOREIGN_CALLS(DEFINE)

static void count_foreign_calls(int rounds) {
    /* A library may skip its look-ups until the program has a network socket. */
    open_socket(SOCK_DGRAM);
    check(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), "socketpair");
    entry.fd = pair[0];
    set = check(epoll_create1(0), "epoll_create1");
    check(epoll_ctl(set, EPOLL_CTL_ADD, pair[0], &event), "epoll_ctl");
    start_counting();
    for (int round = -1; round < rounds; round++) {
#define CALL(name, call) measured_foreign_##name();
        FOREIGN_CALLS(CALL)
        pause_after(round < 0 ? "warm-up" : "traffic");
    }
}

int main(int argc, char **argv) {
    if (argc == 3 && is(argv[1], "foreign")) {
        count_foreign_calls(atoi(argv[2]));
        return 0;
    }
    if (argc < 5)
        errx(2, "usage: counted udp|tcp ROUNDS ADDRESS PORT [MODE ...], or foreign ROUNDS");
    int kind = kind_of(argv[1]), rounds = atoi(argv[2]);
    if (argc > 7) {
        families[0].server = any_endpoint(argv[3], argv[4]);
        families[1].server = any_endpoint(argv[6], argv[4]);
        count_styles(kind, rounds, argv[5], argv + 7);
    } else {
        count_messages(dial(kind, endpoint(argv[3], argv[4])), rounds, argc == 6 ? argv[5] : "");
    }
}
