/* One active connection among idle ones, all in one epoll set.
 *
 *   crowd ADDRESS PORT IDLE
 *
 * For each name on standard input, it times exchanges for a moment and prints that figure.
 */
#include "probe.h"

enum { MOST = 1000 * 1000, TURN = 50 * MILLISECOND };
/* Enough for an idle connection to have touched all of its first buffers. */
enum { PAST_EXCHANGES = 40 };

static int64_t samples[MOST];
static int set;

static int64_t exchange_in_set(int fd) {
    char message[MESSAGE] = {0};
    struct epoll_event events[64];
    int64_t start = now();
    send_message(fd, message);
    while (check(epoll_wait(set, events, 64, -1), "epoll_wait") != 1 || events[0].data.fd != fd) {}
    receive_message(fd, message, 0);
    return now() - start;
}

static int join(struct sockaddr_in server) {
    int fd = dial(SOCK_STREAM, server);
    watch(set, fd);
    for (int round = 0; round < PAST_EXCHANGES; round++)
        exchange_in_set(fd);
    return fd;
}

static double median_half_round_trip(int fd) {
    int count = 0;
    for (int64_t end = now() + TURN; count < MOST && now() < end; count++)
        samples[count] = exchange_in_set(fd);
    return percentile(samples, count, 50) / 2 / MICROSECOND;
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: crowd ADDRESS PORT IDLE");
    struct sockaddr_in server = endpoint(argv[1], argv[2]);
    set = check(epoll_create1(0), "epoll_create1");
    int active = join(server);
    /* This gives both ends the time to open their rings. */
    for (int turn = 0; turn < 10; turn++)
        median_half_round_trip(active);
    for (int left = atoi(argv[3]); left--;)
        join(server);
    report("ready", 1);
    for (char name[32]; scanf("%31s", name) == 1;)
        report(name, median_half_round_trip(active));
}
