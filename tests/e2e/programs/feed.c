/* A numbered multicast feed over many groups, and a reader that keeps disturbing its socket.
 *
 *   feed send VERSION SEED GROUPS  for each line "COUNT CALM" on its input, sends a round
 *   feed read VERSION SEED GROUPS  prints "LOST REPEATED REORDERED" after each round
 *   feed heir SOCKET TALLY         reads a little from a socket that it has inherited
 *
 * Each source numbers its datagrams across all the groups. In a calm round the reader only reads.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PORT = 7000, LIVE_SOURCES = 8, SOURCES = 1 << 16, DATAGRAMS = 1 << 22 };
enum { LONGEST = 4000, SOURCE_LIFE = 400, BETWEEN_EVENTS = 1500 };

struct header {
    uint32_t number, source;
    bool is_calm, ends_round;
};

/* Shared by every process that reads the socket. Only one does at a time. */
static struct tally {
    uint32_t distinct, repeated, reordered, latest[SOURCES];
    bool seen[DATAGRAMS], is_calm;
} *tally;

static int groups, version, level, tally_file;

static long check(long result, const char *what) {
    if (result < 0)
        err(1, "%s", what);
    return result;
}

static struct sockaddr_storage address(const char *v4, const char *v6, int number) {
    struct sockaddr_storage any = {.ss_family = version == 4 ? AF_INET : AF_INET6};
    struct sockaddr_in *in = (void *)&any;
    char text[64];
    snprintf(text, sizeof text, version == 4 ? v4 : v6, number);
    in->sin_port = htons(PORT);
    void *to = version == 4 ? (void *)&in->sin_addr : &((struct sockaddr_in6 *)in)->sin6_addr;
    inet_pton(any.ss_family, text, to);
    return any;
}

static struct sockaddr_storage group(int number) { return address("239.7.7.%d", "ff15::%x", number); }

static void set_option(int fd, int option_level, int name, int value) {
    check(setsockopt(fd, option_level, name, &value, sizeof value), "setsockopt");
}

static int open_socket(void) {
    return check(socket(version == 4 ? AF_INET : AF_INET6, SOCK_DGRAM, 0), "socket");
}

static void send_rounds(void) {
    /* A veth keeps the order only of what one core sends. */
    cpu_set_t core = {0};
    CPU_SET(sched_getcpu(), &core);
    sched_setaffinity(0, sizeof core, &core);
    struct { int fd; uint32_t name; } live[LIVE_SOURCES];
    uint32_t number = 0, names = 0;
    for (int i = 0; i < LIVE_SOURCES; i++)
        live[i].fd = open_socket(), live[i].name = names++;
    for (int count, is_calm; scanf("%d %d", &count, &is_calm) == 2;) {
        while (count--) {
            int i = rand() % LIVE_SOURCES;
            if (!is_calm && rand() % SOURCE_LIFE == 0)
                close(live[i].fd), live[i].fd = open_socket(), live[i].name = names++;
            char message[LONGEST] = {0};
            *(struct header *)message = (struct header){number++, live[i].name, is_calm, !count};
            size_t len = sizeof(struct header) + rand() % (rand() % 50 ? 200 : LONGEST - 100);
            struct sockaddr_storage to = group(rand() % groups);
            check(sendto(live[i].fd, message, len, 0, (void *)&to, sizeof to), "sendto");
            if (rand() % 8 == 0)
                usleep(rand() % 500 ? 200 : 20000);
        }
        puts("sent");
    }
}

static void read_one(int fd, int flags) {
    struct header got;
    check(recv(fd, &got, sizeof got, flags), "recv");
    if (tally->seen[got.number] || got.number < tally->latest[got.source])
        warnx("%u comes after %u", got.number, tally->latest[got.source]);
    if (tally->seen[got.number])
        tally->repeated++;
    else
        tally->distinct++, tally->reordered += got.number < tally->latest[got.source];
    tally->seen[got.number] = true;
    tally->latest[got.source] = got.number;
    tally->is_calm = got.is_calm;
    for (uint32_t number = 0; got.ends_round && number < got.number; number++)
        if (!tally->seen[number])
            warnx("%u is missing", number);
    if (got.ends_round)
        printf("%u %u %u\n", got.number + 1 - tally->distinct, tally->repeated, tally->reordered);
}

/* Stops early when the feed does, so that a round can end while a child reads. */
static void read_a_little(int fd) {
    for (int i = 0; i < 100 && poll(&(struct pollfd){fd, POLLIN, 0}, 1, 50) == 1; i++)
        read_one(fd, MSG_DONTWAIT);
}

static void membership(int fd, int name, int number) {
    struct group_source_req request = {
        if_nametoindex("wire0"), group(number), address("10.77.0.%d", "fd77::%d", 99)};
    check(setsockopt(fd, level, name, &request, sizeof request), "a membership");
}

static void reap(pid_t child) {
    int status;
    if (check(waitpid(child, &status, 0), "waitpid"), status)
        errx(1, "a child ended with status %#x", status);
}

/* The socket is not close-on-exec, so every child could read it. */
static void disturb(int fd, int event) {
    int chosen = rand() % groups;
    char words[2][16];
    pid_t child;
    usleep(rand() % 2 ? 0 : rand() % 30000);
    warnx("event %d, after %u datagrams", event % 7, tally->distinct);
    switch (event % 7) {
    case 0:
        membership(fd, MCAST_JOIN_GROUP, groups);
        membership(fd, MCAST_LEAVE_GROUP, groups);
        break;
    case 1:
        membership(fd, MCAST_BLOCK_SOURCE, chosen);
        membership(fd, MCAST_UNBLOCK_SOURCE, chosen);
        break;
    case 2:
    case 3:
        if (!(child = check(fork(), "fork"))) {
            if (event % 7 == 3)
                read_a_little(fd);
            _exit(0);
        }
        reap(child);
        break;
    case 4:
        if (system("true"))
            errx(1, "the command failed");
        break;
    case 5:
        sprintf(words[0], "%d", fd), sprintf(words[1], "%d", tally_file);
        char *argv[] = {"feed", "heir", words[0], words[1], NULL};
        if (posix_spawn(&child, "/proc/self/exe", NULL, NULL, argv, environ))
            errx(1, "cannot start an heir");
        reap(child);
        break;
    default:
        /* UDP ignores this flag, and Shunt leaves it to the kernel. */
        read_one(fd, MSG_OOB);
    }
}

static void read_rounds(void) {
    struct sockaddr_storage any = address("0.0.0.0", "::", 0);
    int fd = open_socket(), neighbour = open_socket(), set = check(epoll_create(1), "epoll_create");
    for (int i = 0; i < 2; i++) {
        set_option(i ? fd : neighbour, SOL_SOCKET, SO_REUSEADDR, 1);
        check(bind(i ? fd : neighbour, (void *)&any, sizeof any), "bind");
    }
    set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, 16 << 20);
    for (int number = 0; number < groups; number++)
        membership(fd, MCAST_JOIN_GROUP, number);
    struct epoll_event event = {.events = EPOLLIN};
    check(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
    puts("ready");
    for (int events = rand(), countdown = BETWEEN_EVENTS;;) {
        /* A socket that is reported as ready must have something. */
        bool waits = rand() % 2;
        if (waits)
            check(epoll_wait(set, &event, 1, -1), "epoll_wait");
        read_one(fd, waits ? MSG_DONTWAIT : 0);
        if (!tally->is_calm && !countdown--)
            disturb(fd, events++ & 0xffff), countdown = rand() % (2 * BETWEEN_EVENTS);
    }
}

int main(int argc, char **argv) {
    if (argc < 4)
        errx(2, "usage: feed send|read VERSION SEED GROUPS, or feed heir SOCKET TALLY");
    setvbuf(stdout, NULL, _IOLBF, 0);
    int first = atoi(argv[2]), second = atoi(argv[3]);
    bool is_heir = !strcmp(argv[1], "heir");
    tally_file = is_heir ? second : check(memfd_create("tally", 0), "memfd_create");
    check(ftruncate(tally_file, sizeof *tally), "ftruncate");
    tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED, tally_file, 0);
    version = first, level = version == 4 ? IPPROTO_IP : IPPROTO_IPV6;
    groups = argc > 4 ? atoi(argv[4]) : 0;
    srand(second);
    if (is_heir)
        read_a_little(first);
    else if (!strcmp(argv[1], "send"))
        send_rounds();
    else
        read_rounds();
}
