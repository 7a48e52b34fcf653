/* Uses inherited connections, each of which has "the ping" unread and a peer that echoes.
 *
 *   heir STATIC_HEIR SET UNIX_SOCKET USE:FD...
 *
 * A process for each use makes that call first, checks unseen by Shunt that the connection then works,
 * and prints the use's name. The epoll set SET has the connection of the use `set`, and the Unix
 * socket is connected to itself. With -DRAW_CALLS the program has system call instructions of its own.
 */
#define _GNU_SOURCE
#include <err.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef RAW_CALLS
#include "raw_call.h"
#define eventfd_read(fd, word) (raw_call(SYS_read, fd, (long)(word), 8, 0) != 8)
#define eventfd_write(fd, word) (raw_call(SYS_write, fd, (long)&(word), 8, 0) != 8)
#endif

static char **arguments;

/* libc's eventfd functions read and write eight bytes without passing through Shunt. */
static bool exchanges(int fd) {
    eventfd_t got, pong = 12345;
    return !eventfd_read(fd, &got) && !memcmp(&got, "the ping", 8) && !eventfd_write(fd, pong) &&
           !eventfd_read(fd, &got) && got == pong;
}

static bool is_reported(int set, int fd) {
    struct epoll_event event;
    return epoll_wait(set, &event, 1, 0) == 1 && event.data.fd == fd;
}

/* Returns the copy that comes back. */
static int pass(int carrier, int fd) {
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof fd)];
    } control = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_control = &control, .msg_controllen = sizeof control};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    if (sendmsg(carrier, &message, 0) < 0 || recvmsg(carrier, &message, 0) < 0)
        err(1, "SCM_RIGHTS");
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    return fd;
}

static bool make_first_call(const char *use, int *fd) {
    char text[32];
    int count;
    struct iovec vector = {text, 4};
    struct mmsghdr message = {.msg_hdr = {.msg_iov = &vector, .msg_iovlen = 1}};
    if (!strcmp(use, "recv"))
        return recv(*fd, text, 4, MSG_PEEK | MSG_DONTWAIT) == 4;
    if (!strcmp(use, "recvmmsg"))
        return recvmmsg(*fd, &message, 1, MSG_PEEK, NULL) == 1;
    if (!strcmp(use, "write"))
        return write(*fd, "", 0) == 0;
    if (!strcmp(use, "ioctl"))
        return ioctl(*fd, FIONREAD, &count) == 0 && count == 8;
    if (!strcmp(use, "poll"))
        return poll(&(struct pollfd){*fd, POLLIN, 0}, 1, 0) == 1;
    if (!strcmp(use, "select")) {
        fd_set readable = {0};
        FD_SET(*fd, &readable);
        return select(*fd + 1, &readable, NULL, NULL, &(struct timeval){0}) == 1;
    }
    if (!strcmp(use, "epoll")) {
        int set = epoll_create1(0);
        struct epoll_event event = {EPOLLIN, {.fd = *fd}};
        return epoll_ctl(set, EPOLL_CTL_ADD, *fd, &event) == 0 && is_reported(set, *fd);
    }
    if (!strcmp(use, "set"))
        return is_reported(atoi(arguments[2]), *fd);
    if (!strcmp(use, "dup"))
        return (*fd = dup(*fd)) >= 0;
    if (!strcmp(use, "fdopen"))
        return fdopen(*fd, "r");
    if (!strcmp(use, "stdin"))
        return (*fd = dup2(*fd, STDIN_FILENO)) >= 0;
    if (!strcmp(use, "passed"))
        return (*fd = pass(atoi(arguments[3]), *fd)) >= 0;
    if (!strcmp(use, "exec")) {
        snprintf(text, sizeof text, "raw:%d", *fd);
        execl(arguments[1], arguments[1], "", "", "", text, NULL);
    }
    return !strcmp(use, "raw");
}

int main(int count, char **words) {
    arguments = words;
    for (int index = 4; index < count; index++) {
        if (fork())
            continue;
        const char *use = strtok(words[index], ":");
        int fd = atoi(strtok(NULL, ":"));
        if (!make_first_call(use, &fd))
            err(1, "%s", use);
        if (!exchanges(fd))
            errx(1, "the connection does not work after %s", use);
        puts(use);
        return 0;
    }
    while (wait(NULL) > 0) {}
}
