/* What the probes share. Each prints its figures as lines of a name and a number. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE = 64, MICROSECOND = 1000, MILLISECOND = 1000 * 1000, SECOND = 1000 * 1000 * 1000 };
enum { LONGEST_MESSAGE = 16 << 10 };

/* How a message to the `framed` server starts. If it is held, its echo waits for one more byte. */
struct frame_header {
    int length, is_held;
};

static inline long check(long result, const char *what) {
    if (result < 0)
        err(1, "%s", what);
    return result;
}

static inline bool is(const char *word, const char *expected) { return !strcmp(word, expected); }

static inline int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

static inline void spin_until(int64_t time) {
    while (now() < time) {}
}

static inline void report(const char *name, double value) {
    printf("%s %.3f\n", name, value);
    fflush(stdout);
}

static inline void set_option(int fd, int level, int name, int value) {
    check(setsockopt(fd, level, name, &value, sizeof value), "setsockopt");
}

static inline struct sockaddr_in endpoint(const char *address, const char *port) {
    struct sockaddr_in parsed = {.sin_family = AF_INET, .sin_port = htons(atoi(port))};
    if (!inet_aton(address, &parsed.sin_addr))
        errx(2, "%s is not an IPv4 address", address);
    return parsed;
}

/* An address of either family. */
struct any_endpoint {
    struct sockaddr_in6 address;
    socklen_t len;
};

static inline struct any_endpoint any_endpoint(const char *address, const char *port) {
    struct any_endpoint parsed = {{AF_INET6, .sin6_port = htons(atoi(port))}, sizeof parsed.address};
    if (inet_pton(AF_INET6, address, &parsed.address.sin6_addr) != 1) {
        struct sockaddr_in ipv4 = endpoint(address, port);
        memcpy(&parsed.address, &ipv4, parsed.len = sizeof ipv4);
    }
    return parsed;
}

static inline int kind_of(const char *protocol) {
    return is(protocol, "udp") ? SOCK_DGRAM : SOCK_STREAM;
}

static inline int open_socket_of(int family, int kind) {
    int fd = check(socket(family, kind, 0), "socket");
    if (kind == SOCK_STREAM)
        set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    return fd;
}

static inline int open_socket(int kind) { return open_socket_of(AF_INET, kind); }

static inline int dial(int kind, struct sockaddr_in to) {
    int fd = open_socket(kind);
    check(connect(fd, (struct sockaddr *)&to, sizeof to), "connect");
    return fd;
}

static inline void watch(int set, int fd) {
    struct epoll_event event = {EPOLLIN, {.fd = fd}};
    check(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

static inline void send_message(int fd, const char *message) {
    if (send(fd, message, MESSAGE, 0) != MESSAGE)
        err(1, "send");
}

/* Spins if `flags` has MSG_DONTWAIT. Returns false at the end of the stream. */
static inline bool receive_message(int fd, char *message, int flags) {
    ssize_t got;
    while ((got = recv(fd, message, MESSAGE, flags)) < 0 && errno == EAGAIN) {}
    if (got > 0 && got != MESSAGE)
        errx(1, "a message of %zd bytes", got);
    return got > 0;
}

/* Returns the nanoseconds of one round trip. */
static inline int64_t exchange(int fd, int flags) {
    char message[MESSAGE] = {0};
    int64_t start = now();
    send_message(fd, message);
    if (!receive_message(fd, message, flags))
        errx(1, "the server has gone");
    return now() - start;
}

static inline int ascending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* Sorts the samples. */
static inline double percentile(int64_t *samples, size_t count, double rank) {
    qsort(samples, count, sizeof *samples, ascending);
    return samples[(size_t)(rank / 100 * (count - 1))];
}
