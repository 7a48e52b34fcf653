/* An echo server that reads and writes through libc, and waits in some way that libc does not see.
 *
 *     raw_waiter tcp|udp PORT WAY
 *
 *   epoll     as async-io: O_NONBLOCK, the set and the wait are all raw, and a timer ticks
 *   mixed     the set is made and filled through libc, and only the wait is raw
 *   poll      a raw poll, with a burst of failed reads at each tick
 *   first     a raw poll before the first read, and no timer
 *   blocking  a raw poll before each read of a blocking socket
 *   late      blocking reads at first, and then as `epoll`
 *   spin      no wait at all
 *   busy      the same, and it never yields its core
 *   nap       a timed sleep after each failed read
 *   behind    a timed sleep after each read of 8 bytes, so that it falls behind its client
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "raw_call.h"

enum { TICK_MS = 10, BURST = 20, BLOCKING_ROUNDS = 100 };

static const char *way;
static int fd, set = -1;

static int is(const char *name) { return !strcmp(way, name); }

static void wait_raw(int ticks) {
    struct epoll_event event;
    struct pollfd entry = {.fd = fd, .events = POLLIN};
    struct timespec tick = {.tv_nsec = TICK_MS * 1000000};
    if (set >= 0)
        raw_call(SYS_epoll_pwait, set, (long)&event, 1, ticks ? TICK_MS : -1);
    else
        raw_call(SYS_ppoll, (long)&entry, 1, ticks ? (long)&tick : 0, 0);
}

static void join_raw_set(void) {
    int on = 1;
    raw_call(SYS_ioctl, fd, FIONBIO, (long)&on, 0);
    set = raw_call(SYS_epoll_create1, 0, 0, 0, 0);
    raw_call(SYS_epoll_ctl, set, EPOLL_CTL_ADD, fd, (long)&(struct epoll_event){.events = EPOLLIN});
}

/* Returns whether there was a message. */
static int echo(void) {
    char message[2048];
    struct sockaddr_in from;
    socklen_t from_len = sizeof from;
    size_t room = is("behind") ? 8 : sizeof message;
    ssize_t len = recvfrom(fd, message, room, 0, (struct sockaddr *)&from, &from_len);
    if (len == 0)
        exit(0);
    if (len < 0 && errno == EAGAIN)
        return 0;
    if (len < 0 || sendto(fd, message, len, 0, from_len ? (void *)&from : NULL, from_len) != len)
        err(1, "echo");
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: raw_waiter tcp|udp PORT WAY");
    int is_tcp = !strcmp(argv[1], "tcp");
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    way = argv[3];
    fd = socket(AF_INET, is_tcp ? SOCK_STREAM : SOCK_DGRAM, 0);
    if (bind(fd, (struct sockaddr *)&address, sizeof address) ||
        (is_tcp && (listen(fd, 1) || (fd = accept(fd, NULL, NULL)) < 0)))
        err(1, "cannot serve");

    for (int round = 0; is("late") && round < BLOCKING_ROUNDS; round++)
        echo();
    if (is("epoll") || is("late"))
        join_raw_set();
    else if (!is("blocking"))
        fcntl(fd, F_SETFL, O_NONBLOCK);
    if (is("mixed")) {
        set = epoll_create1(0);
        epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});
    }
    for (; is("behind"); usleep(1000))
        echo();
    for (;;) {
        if (is("first") || is("blocking")) {
            wait_raw(0);
            echo();
            continue;
        }
        for (int failures = 0; failures < (is("poll") ? BURST : 1);)
            failures += !echo();
        if (is("spin"))
            sched_yield();
        else if (is("nap"))
            usleep(1000);
        else if (!is("busy"))
            wait_raw(is("epoll") || is("poll"));
    }
}
