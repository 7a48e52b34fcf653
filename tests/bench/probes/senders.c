/* The UDP peers of stalls.c.
 *
 *   senders ports ADDRESS PORT COUNT     a few exchanges from each of COUNT source ports
 *   senders steady ADDRESS PORT COUNT    exchanges from one port, until it is killed
 *   senders groups ADDRESS PORT COUNT    datagrams to each of COUNT groups in turn, for two seconds
 */
#include "stalls.h"

enum { FIRST_PORT = 10000, EXCHANGES = 3, BURST = 10 };

/* A datagram may be lost, so this does not wait long for its echo. */
static void ask(struct sockaddr_in server, int port, int64_t exchanges) {
    char message[MESSAGE] = {0};
    int fd = open_socket(SOCK_DGRAM);
    struct timeval patience = {.tv_usec = 100 * 1000};
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_port = htons(port)};
    check(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience), "setsockopt");
    check(bind(fd, (struct sockaddr *)&own, sizeof own), "bind");
    check(connect(fd, (struct sockaddr *)&server, sizeof server), "connect");
    while (exchanges--) {
        send_message(fd, message);
        if (recv(fd, message, MESSAGE, 0) < 0 && errno != EAGAIN)
            err(1, "recv");
        if (!port)
            usleep(100);
    }
    close(fd);
}

static void feed(struct sockaddr_in peer, int count) {
    int fd = open_socket(SOCK_DGRAM);
    for (int64_t sent = 0, end = now() + 2L * SECOND; now() < end; sent++) {
        struct sockaddr_in to = group(peer, sent % count);
        check(sendto(fd, (char[MESSAGE]){0}, MESSAGE, 0, (struct sockaddr *)&to, sizeof to), "sendto");
        if (sent % BURST == 0)
            usleep(300);
    }
}

int main(int argc, char **argv) {
    if (argc != 5)
        errx(2, "usage: senders ports|steady|groups ADDRESS PORT COUNT");
    struct sockaddr_in server = endpoint(argv[2], argv[3]);
    int count = atoi(argv[4]);
    if (is(argv[1], "groups"))
        feed(server, count);
    else if (is(argv[1], "steady"))
        ask(server, 0, INT64_MAX);
    else
        for (int index = 0; index < count; index++)
            ask(server, FIRST_PORT + index, EXCHANGES);
}
