/* Closes connections without libc, and has each of libc's ways to make a descriptor take the number.
 * It sends the way's name first. Nothing else may reach the peer.  makers ADDRESS PORT */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dirent.h>
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <pty.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "raw_call.h"

enum { ROUNDS = 50 };

static struct sockaddr_in peer = {.sin_family = AF_INET};
static int channel[2];

/* Returns the number of a connection that has just been closed out of sight. */
static int close_unseen(const char *name) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&peer, sizeof peer))
        err(1, "connect");
    char byte = '.';
    for (int round = 0; round < ROUNDS; round++)
        if (write(fd, &byte, 1) != 1 || read(fd, &byte, 1) != 1)
            err(1, "echo");
    if (write(fd, name, strlen(name)) < 0 || raw_call(SYS_close, fd, 0, 0, 0))
        err(1, "%s", name);
    return fd;
}

/* libc and the kernel must agree on what the number names. */
static void check(const char *name, int closed, int made) {
    if (made != closed)
        err(1, "%s gave %d in place of %d", name, made, closed);
    long through_libc = send(made, "leak", 4, MSG_DONTWAIT | MSG_NOSIGNAL);
    long raw = raw_call(SYS_sendto, made, (long)"leak", 4, MSG_DONTWAIT | MSG_NOSIGNAL);
    if ((through_libc < 0) != (raw < 0))
        errx(1, "after %s, send gave %ld and the kernel %ld", name, through_libc, raw);
    puts(name);
}

static int received(int batched) {
    char byte = 0, control[CMSG_SPACE(sizeof(int))] __attribute__((aligned(8))) = {0};
    struct iovec data = {&byte, 1};
    struct mmsghdr batch = {.msg_hdr = {0, 0, &data, 1, control, sizeof control, 0}};
    struct cmsghdr *rights = (struct cmsghdr *)control;
    *rights = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    sendmsg(channel[0], &batch.msg_hdr, 0);
    if (batched)
        recvmmsg(channel[1], &batch, 1, 0, NULL);
    else
        recvmsg(channel[1], &batch.msg_hdr, 0);
    int fd;
    memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    return fd;
}

static int shared_memory(void) {
    char name[64];
    snprintf(name, sizeof name, "/shunt-test-%d", getpid());
    int fd = shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600);
    shm_unlink(name);
    return fd;
}

#define TRY(call)                                                                                  \
    do {                                                                                           \
        int closed = close_unseen(#call);                                                          \
        check(#call, closed, (call));                                                              \
    } while (0)
#define TRY_PAIR(call) TRY((call) ? -1 : pair[0])

int main(int argc, char **argv) {
    if (argc != 3 || !inet_pton(AF_INET, argv[1], &peer.sin_addr))
        errx(2, "usage: makers ADDRESS PORT");
    peer.sin_port = htons(atoi(argv[2]));
    int (*open_by_handle)(const char *, int) = dlsym(dlopen("libc.so.6", RTLD_NOW), "open");
    int pair[2], namespace = socket(AF_UNIX, SOCK_DGRAM, 0), SIOCGSKNS = 0x894c;
    /* Flags that the compiler does not know select the fortified forms. */
    volatile int read_only = O_RDONLY;
    sigset_t signals;
    sigemptyset(&signals);
    socketpair(AF_UNIX, SOCK_DGRAM, 0, channel);

    TRY(open("file", O_RDWR | O_CREAT, 0600));
    TRY(open("file", read_only));
    TRY(open64("file", O_RDWR));
    TRY(openat(AT_FDCWD, "file", O_RDWR));
    TRY(openat64(AT_FDCWD, "file", read_only));
    TRY(open_by_handle("file", O_RDWR));
    TRY(creat("file", 0600));
    TRY(fileno(fopen("file", "w")));
    TRY(fileno(tmpfile()));
    TRY(fileno(popen("true", "r")));
    TRY(dirfd(opendir(".")));
    TRY(mkstemp((char[]){"XXXXXX"}));
    TRY(mkostemps((char[]){"XXXXXX.a"}, 2, 0));
    TRY(memfd_create("memory", 0));
    TRY(shared_memory());
    TRY(eventfd(0, 0));
    TRY(timerfd_create(CLOCK_MONOTONIC, 0));
    TRY(signalfd(-1, &signals, 0));
    TRY(inotify_init1(0));
    TRY(epoll_create1(0));
    TRY(posix_openpt(O_RDWR | O_NOCTTY));
    TRY(socket(AF_UNIX, SOCK_STREAM, 0));
    TRY(dup(STDIN_FILENO));
    TRY(fcntl(STDIN_FILENO, F_DUPFD, 0));
    TRY(ioctl(namespace, SIOCGSKNS));
    TRY(received(0));
    TRY(received(1));
    TRY(syscall(SYS_openat, AT_FDCWD, "file", O_RDWR));
    TRY(syscall(SYS_eventfd2, 0, 0));
    TRY(syscall(SYS_pidfd_open, getpid(), 0));
    TRY_PAIR(pipe(pair));
    TRY_PAIR(pipe2(pair, O_CLOEXEC));
    TRY_PAIR(socketpair(AF_UNIX, SOCK_STREAM, 0, pair));
    TRY_PAIR(openpty(&pair[0], &pair[1], NULL, NULL, NULL));
    TRY_PAIR(syscall(SYS_pipe2, pair, 0));
    TRY_PAIR(syscall(SYS_socketpair, AF_UNIX, SOCK_STREAM, 0, pair));
}
