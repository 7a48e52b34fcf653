/* The longest pause of a busy thread, which makes only calls that never wait for a peer.
 *
 *   stalls connections ADDRESS PORT COUNT    it uses one connection, and COUNT others are idle
 *   stalls private ADDRESS PORT COUNT        the same, and they are close-on-exec
 *   stalls groups ADDRESS PORT COUNT         it also reads COUNT multicast sockets
 *   stalls flood ADDRESS PORT COUNT          it and a blocking thread also send UDP to PORT + 1
 *   stalls server ADDRESS PORT COUNT         it echoes UDP
 *
 * Each line of input is a name, and perhaps `fork` or a command for `system`. It does that, and
 * prints the longest pause since the last line under that name, in microseconds.
 */
#include "stalls.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>

/* The rest between two turns, which leaves the core to Shunt's own threads. */
enum { REST = 50 * MICROSECOND };

static _Atomic int64_t longest, turns, exchanges, refusals;
static int statistics, busy = -1, server = -1, groups = -1, flooded = -1;

/* The time that this thread has not spent waiting for a core, from an arbitrary start. */
static int64_t own_time(void) {
    for (long long queued = -1, before, time = 0;; time = now()) {
        char text[96] = {0};
        check(pread(statistics, text, sizeof text - 1, 0), "schedstat");
        before = queued;
        if (sscanf(text, "%*d %lld", &queued) != 1)
            errx(1, "this kernel does not count the time that a thread waits for a core");
        if (queued == before)
            return time - queued;
    }
}

static long note_pause(int64_t began, long result, int error) {
    int64_t pause = own_time() - began;
    for (int64_t seen = longest; pause > seen && !atomic_compare_exchange_weak(&longest, &seen, pause);) {}
    if (result < 0 && error != EAGAIN)
        errx(1, "a call failed: %s", strerror(error));
    return result;
}

#define TIMED(call) ({ int64_t began = own_time(); long result = call; note_pause(began, result, errno); })

static void exchange_without_waiting(void) {
    static long awaited;
    char message[MESSAGE] = {0};
    long count = awaited ? TIMED(recv(busy, message, awaited, MSG_DONTWAIT))
                         : TIMED(send(busy, message, MESSAGE, MSG_DONTWAIT));
    if (count == 0)
        errx(1, "the server has gone");
    if (count > 0) {
        awaited = awaited ? awaited - count : count;
        exchanges += !awaited;
    }
}

static void echo_datagrams(void) {
    char message[MESSAGE];
    struct sockaddr from;
    socklen_t len = sizeof from;
    for (long got; (got = TIMED(recvfrom(server, message, MESSAGE, MSG_DONTWAIT, &from, &len))) > 0; exchanges++)
        TIMED(sendto(server, message, got, MSG_DONTWAIT, &from, len));
}

static void read_groups(void) {
    char message[MESSAGE];
    struct epoll_event events[64];
    for (long left = TIMED(epoll_wait(groups, events, 64, 0)); left-- > 0;)
        TIMED(recv(events[left].data.fd, message, MESSAGE, MSG_DONTWAIT));
}

static void *keep_busy(void *unused) {
    statistics = check(open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC), "schedstat");
    /* It goes ahead of every other thread, and so meets each hold of a lock. */
    if ((errno = pthread_setschedparam(pthread_self(), SCHED_FIFO, &(struct sched_param){2})))
        err(1, "real-time priority");
    for (;; turns++) {
        usleep(REST / MICROSECOND);
        if (busy >= 0)
            exchange_without_waiting();
        if (server >= 0)
            echo_datagrams();
        if (groups >= 0)
            read_groups();
        if (flooded >= 0)
            refusals += TIMED(send(flooded, (char[MESSAGE]){0}, MESSAGE, MSG_DONTWAIT)) < 0;
    }
    return unused;
}

static void *flood(void *fd) {
    for (;; usleep(REST / MICROSECOND))
        send_message((intptr_t)fd, (char[MESSAGE]){0});
    return NULL;
}

static void start(void *routine(void *), intptr_t argument) {
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, routine, (void *)argument)))
        err(1, "pthread_create");
}

static int bound_socket(struct sockaddr_in at) {
    int fd = open_socket(SOCK_DGRAM);
    check(bind(fd, (struct sockaddr *)&at, sizeof at), "bind");
    return fd;
}

static void join_groups(struct sockaddr_in peer, int count) {
    groups = check(epoll_create1(0), "epoll_create1");
    for (int index = 0; index < count; index++) {
        struct ip_mreq membership = {.imr_multiaddr = group(peer, index).sin_addr};
        int fd = bound_socket(group(peer, index));
        check(setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &membership, sizeof membership), "join");
        watch(groups, fd);
    }
}

static void set_up(const char *mode, struct sockaddr_in at, int count) {
    if (is(mode, "server")) {
        server = bound_socket(at);
        return;
    }
    busy = dial(SOCK_STREAM, at);
    if (is(mode, "connections")) {
        while (count--)
            exchange(dial(SOCK_STREAM, at), 0);
    } else if (is(mode, "private")) {
        for (int fd = busy; check(fcntl(fd, F_SETFD, FD_CLOEXEC), "fcntl") == 0 && count--;)
            exchange(fd = dial(SOCK_STREAM, at), 0);
    } else if (is(mode, "groups")) {
        join_groups(at, count);
    } else if (is(mode, "flood")) {
        at.sin_port = htons(ntohs(at.sin_port) + 1);
        flooded = dial(SOCK_DGRAM, at);
        start(flood, dial(SOCK_DGRAM, at));
    } else {
        errx(2, "no mode is called %s", mode);
    }
}

static void run(const char *command) {
    int status = 0;
    if (!is(command, "fork"))
        status = system(command);
    else if (check(fork(), "fork") == 0)
        _exit(0);
    else
        check(wait(&status), "wait");
    if (status)
        errx(1, "%s has failed", command);
}

static void report_part(const char *name, const char *part, double value) {
    char full[64];
    snprintf(full, sizeof full, "%s-%s", name, part);
    report(full, value);
}

int main(int argc, char **argv) {
    if (argc != 5)
        errx(2, "usage: stalls connections|private|groups|flood|server ADDRESS PORT COUNT");
    set_up(argv[1], endpoint(argv[2], argv[3]), atoi(argv[4]));
    start(keep_busy, 0);
    report("ready", 1);
    for (char line[128], name[32], command[96]; fgets(line, sizeof line, stdin);) {
        int64_t began = now();
        if (sscanf(line, "%31s %95[^\n]", name, command) == 2)
            run(command);
        report_part(name, "call", (double)(now() - began) / MICROSECOND);
        /* A pause that is under way belongs to this figure. */
        for (int64_t turn = turns; turn == turns;)
            usleep(100);
        report_part(name, "exchanges", atomic_exchange(&exchanges, 0));
        report_part(name, "refusals", atomic_exchange(&refusals, 0));
        report(name, (double)atomic_exchange(&longest, 0) / MICROSECOND);
    }
}
