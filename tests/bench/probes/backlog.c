/* The dearest receive call while a multicast backlog is read.
 *
 *   backlog send GROUP PORT       warms one source up, and then sends the backlog from new ones
 *   backlog receive GROUP PORT    reads until the backlog starts, waits for its input to end, and
 *                                 prints the most processor time that one call then takes
 */
#include "probe.h"

enum { WARM = 500, BACKLOG = 100 * 1000, SOURCES = 4, BUFFER = 128 << 20 };

static int64_t processor_time(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

/* Every other datagram goes to a second group, which the kernel still carries. */
static void send_backlog(struct sockaddr_in groups[2]) {
    int first = dial(SOCK_DGRAM, groups[0]), sources[SOURCES];
    for (int i = 0; i <= WARM; i++, usleep(1000))
        send_message(first, (char[MESSAGE]){i == WARM});
    for (int i = 0; i < SOURCES; i++)
        sources[i] = dial(SOCK_DGRAM, groups[i % 2]);
    for (int i = 0; i < BACKLOG; i++)
        send_message(sources[i % SOURCES], (char[MESSAGE]){0});
}

static void receive_backlog(struct sockaddr_in groups[2]) {
    int fd = open_socket(SOCK_DGRAM);
    set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, BUFFER);
    for (int i = 0; i < 2; i++) {
        struct ip_mreq membership = {.imr_multiaddr = groups[i].sin_addr};
        check(setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &membership, sizeof membership), "join");
    }
    struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = groups[0].sin_port};
    check(bind(fd, (struct sockaddr *)&any, sizeof any), "bind");
    char message[MESSAGE];
    while (receive_message(fd, message, 0) && !message[0]) {}
    while (getchar() != EOF) {}
    int64_t longest = 0, start = processor_time(), before = start;
    for (int i = 0; i < BACKLOG; i++) {
        check(recv(fd, message, MESSAGE, MSG_DONTWAIT), "a datagram of the backlog");
        int64_t after = processor_time();
        longest = after - before > longest ? after - before : longest;
        before = after;
    }
    report("longest", (double)longest / MICROSECOND);
    report("mean", (double)(before - start) / BACKLOG / MICROSECOND);
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: backlog send|receive GROUP PORT");
    struct sockaddr_in groups[2] = {endpoint(argv[2], argv[3]), endpoint(argv[2], argv[3])};
    groups[1].sin_addr.s_addr += htonl(1);
    (is(argv[1], "send") ? send_backlog : receive_backlog)(groups);
}
