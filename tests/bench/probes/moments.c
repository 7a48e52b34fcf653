/* Rare moments in the life of a TCP connection to an echo server, in microseconds.
 *
 *   moments silence|silence-spinning ADDRESS PORT   the first message after 50 ms
 *   moments pauses ADDRESS PORT                     an adoption and a hand-back
 *   moments idle ADDRESS PORT                       exchanges, then waits for its input to end
 */
#include "probe.h"

#include <poll.h>

enum { SAMPLES = 21, SILENCE = 50 * MILLISECOND, WARM_UP = 500 * MILLISECOND };
/* The socket is adopted within the EARLY exchanges. The later ones give the usual cost. */
enum { EARLY = 24, EXCHANGES = 200 };

static int dial_and_warm_up(struct sockaddr_in server, int flags) {
    int fd = dial(SOCK_STREAM, server), count = 0;
    for (int64_t end = now() + WARM_UP; count < 1000 || now() < end; count++)
        exchange(fd, flags);
    report("exchanges", count);
    return fd;
}

static void time_silences(int fd, int flags) {
    int64_t samples[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) {
        spin_until(now() + SILENCE);
        samples[i] = exchange(fd, flags);
    }
    report("first", percentile(samples, SAMPLES, 50) / 2 / MICROSECOND);
}

static void time_pauses(struct sockaddr_in server) {
    int64_t adoptions[SAMPLES], hand_backs[SAMPLES], exchanges[EXCHANGES];
    for (int i = 0; i < SAMPLES; i++) {
        int fd = dial(SOCK_STREAM, server);
        /* The first exchange also waits for the server to accept. */
        exchange(fd, 0);
        for (int round = 0; round < EXCHANGES; round++)
            exchanges[round] = exchange(fd, 0);
        adoptions[i] = percentile(exchanges, EARLY, 100);
        adoptions[i] -= percentile(exchanges, EXCHANGES, 50);
        int stamp;
        socklen_t len = sizeof stamp;
        int64_t start = now();
        /* Only the kernel can answer this option, so asking for it causes a hand-back. */
        check(getsockopt(fd, IPPROTO_TCP, TCP_TIMESTAMP, &stamp, &len), "getsockopt");
        hand_backs[i] = now() - start;
        close(fd);
    }
    report("adoption", percentile(adoptions, SAMPLES, 50) / MICROSECOND);
    report("hand-back", percentile(hand_backs, SAMPLES, 50) / MICROSECOND);
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: moments silence|silence-spinning|pauses|idle ADDRESS PORT");
    struct sockaddr_in server = endpoint(argv[2], argv[3]);
    int flags = is(argv[1], "silence-spinning") ? MSG_DONTWAIT : 0;
    int fd = dial_and_warm_up(server, flags);
    if (is(argv[1], "idle")) {
        check(poll((struct pollfd[]){{fd, POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}}, 2, -1), "poll");
    } else if (is(argv[1], "pauses")) {
        close(fd);
        time_pauses(server);
    } else {
        time_silences(fd, flags);
    }
}
