/* A correct program whose threads synchronise only through descriptors, to be built with a sanitizer.
 *
 *   sanitized ADDRESS PORT
 *
 * Each line of input is a command, and is answered with the number of messages that it moved:
 *
 *   talk    two threads take turns on a connection to an echo server
 *   fork    a child is forked, and ends
 *   fault   the program overruns a block and races with itself, which the sanitizer must report
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

enum { ROUNDS = 100, LENGTH = 600 };

static int connection, set, done[2];
/* Only the message on the connection orders the accesses to this. */
static char sent[LENGTH];

static void check(int holds, const char *what)
{
    if (!holds)
        err(1, "%s", what);
}

static void *receive(void *unused)
{
    for (int round = 0; round < ROUNDS; round++) {
        struct epoll_event event;
        char echoed[LENGTH];
        check(epoll_wait(set, &event, 1, -1) == 1, "epoll_wait");
        /* Only epoll_ctl orders this after the other thread's allocation. */
        check(*(int *)event.data.ptr == round, "round");
        free(event.data.ptr);
        check(recv(connection, echoed, LENGTH, MSG_WAITALL) == LENGTH, "recv");
        check(memcmp(echoed, sent, LENGTH) == 0, "echo");
        check(write(done[1], "", 1) == 1, "write");
    }
    return unused;
}

static int talk(void)
{
    pthread_t receiver;
    check(pthread_create(&receiver, NULL, receive, NULL) == 0, "pthread_create");
    for (int round = 0; round < ROUNDS; round++) {
        int *note = malloc(sizeof *note);
        char byte;
        *note = round;
        struct epoll_event event = {EPOLLIN, {.ptr = note}};
        check(epoll_ctl(set, EPOLL_CTL_ADD, connection, &event) == 0, "epoll_ctl");
        memset(sent, round, LENGTH);
        check(send(connection, sent, LENGTH, 0) == LENGTH, "send");
        check(poll(&(struct pollfd){done[0], POLLIN, 0}, 1, -1) == 1, "poll");
        check(read(done[0], &byte, 1) == 1, "read");
        check(epoll_ctl(set, EPOLL_CTL_DEL, connection, NULL) == 0, "epoll_ctl");
    }
    check(pthread_join(receiver, NULL) == 0, "pthread_join");
    return 2 * ROUNDS;
}

static void *overrun(void *block)
{
    ((volatile char *)block)[1] = 1;
    return NULL;
}

int main(int count, char **arguments)
{
    check(count == 3, "usage");
    struct sockaddr_in server = {.sin_family = AF_INET, .sin_port = htons(atoi(arguments[2]))};
    inet_pton(AF_INET, arguments[1], &server.sin_addr);
    connection = socket(AF_INET, SOCK_STREAM, 0);
    check(connect(connection, (struct sockaddr *)&server, sizeof server) == 0, "connect");
    check((set = epoll_create1(0)) >= 0 && pipe(done) == 0, "set-up");
    /* A set that has never held a socket is left to the kernel. */
    struct epoll_event never = {0};
    check(epoll_ctl(set, EPOLL_CTL_ADD, socket(AF_INET, SOCK_DGRAM, 0), &never) == 0, "epoll_ctl");

    for (char line[16]; fgets(line, sizeof line, stdin); fflush(stdout)) {
        int messages = 0, status;
        if (strcmp(line, "talk\n") == 0) {
            messages = talk();
        } else if (strcmp(line, "fork\n") == 0) {
            if (fork() == 0)
                _exit(0);
            check(wait(&status) > 0 && status == 0, "child");
        } else {
            pthread_t rival;
            char *block = malloc(1);
            check(pthread_create(&rival, NULL, overrun, block) == 0, "pthread_create");
            usleep(10000);
            overrun(block);
            pthread_join(rival, NULL);
            free(block);
        }
        printf("%d\n", messages);
    }
    return close(connection);
}
