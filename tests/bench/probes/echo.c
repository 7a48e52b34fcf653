/* The server for the other probes. It runs until it is killed.
 *
 *   echo udp|threads|fork|spin|epoll|framed ADDRESS PORT
 *
 * The last five serve TCP: with a blocking thread or process for each connection, by spinning on
 * one connection after another, from one epoll set, or for messages that start with their length.
 */
#include "probe.h"

#include <pthread.h>
#include <signal.h>

static void serve_datagrams(int fd) {
    for (;;) {
        char message[LONGEST_MESSAGE];
        struct sockaddr_in6 from;
        socklen_t len = sizeof from;
        long got = recvfrom(fd, message, sizeof message, 0, (struct sockaddr *)&from, &len);
        check(got, "recv");
        check(sendto(fd, message, got, 0, (struct sockaddr *)&from, len), "sendto");
    }
}

static bool echo_one(int fd, int flags) {
    char message[MESSAGE];
    bool open = receive_message(fd, message, flags);
    if (open)
        send_message(fd, message);
    else
        close(fd);
    return open;
}

static int take(int listener) { return check(accept(listener, NULL, NULL), "accept"); }

static void *serve_connection(void *fd) {
    while (echo_one((intptr_t)fd, 0)) {}
    return NULL;
}

static void serve_with_threads(int listener, void *(*serve)(void *)) {
    for (;;) {
        pthread_t thread;
        intptr_t fd = take(listener);
        if ((errno = pthread_create(&thread, NULL, serve, (void *)fd)))
            err(1, "pthread_create");
        pthread_detach(thread);
    }
}

static void serve_with_processes(int listener) {
    signal(SIGCHLD, SIG_IGN);
    for (;;) {
        intptr_t fd = take(listener);
        if (!check(fork(), "fork")) {
            close(listener);
            serve_connection((void *)fd);
            exit(0);
        }
        close(fd);
    }
}

static void serve_spinning(int listener) {
    for (;;)
        for (int fd = take(listener); echo_one(fd, MSG_DONTWAIT);) {}
}

static void serve_from_a_set(int listener) {
    int set = check(epoll_create1(0), "epoll_create1");
    watch(set, listener);
    for (;;) {
        struct epoll_event events[64];
        for (int left = check(epoll_wait(set, events, 64, -1), "epoll_wait"); left--;) {
            if (events[left].data.fd == listener)
                watch(set, take(listener));
            else
                echo_one(events[left].data.fd, 0);
        }
    }
}

static void *serve_framed(void *connection) {
    char message[LONGEST_MESSAGE];
    struct frame_header header;
    int fd = (intptr_t)connection;
    while (recv(fd, &header, sizeof header, MSG_PEEK | MSG_WAITALL) == sizeof header &&
           (size_t)header.length <= sizeof message &&
           recv(fd, message, header.length, MSG_WAITALL) == header.length) {
        if (header.is_held) {
            set_option(fd, IPPROTO_TCP, TCP_QUICKACK, 1);
            check(recv(fd, &(char){0}, 1, 0), "recv");
        }
        check(send(fd, message, header.length, 0), "send");
    }
    close(fd);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: echo udp|threads|fork|spin|epoll|framed ADDRESS PORT");
    struct any_endpoint at = any_endpoint(argv[2], argv[3]);
    int fd = open_socket_of(at.address.sin6_family, kind_of(argv[1]));
    check(bind(fd, (struct sockaddr *)&at.address, at.len), "bind");
    if (is(argv[1], "udp"))
        serve_datagrams(fd);
    check(listen(fd, 1024), "listen");
    if (is(argv[1], "threads"))
        serve_with_threads(fd, serve_connection);
    if (is(argv[1], "fork"))
        serve_with_processes(fd);
    if (is(argv[1], "spin"))
        serve_spinning(fd);
    if (is(argv[1], "epoll"))
        serve_from_a_set(fd);
    if (is(argv[1], "framed"))
        serve_with_threads(fd, serve_framed);
    errx(2, "no way of serving is called %s", argv[1]);
}
