/* Both ends of connections over loopback, in one thread, once Shunt carries them in shared memory.
 *
 *   neighbours count PORT ROUNDS   exchanges for callgrind to count, with a dump after each round
 *   neighbours idle PORT COUNT     for each line on standard input, makes COUNT more and prints `ready`
 */
#include "probe.h"

#include <valgrind/callgrind.h>

enum { EXCHANGES = 100, PATIENCE = 60 };

static char message[MESSAGE];

__attribute__((noipa)) static void measured_send(int fd) { send_message(fd, message); }

__attribute__((noipa)) static void measured_recv(int fd) {
    if (!receive_message(fd, message, 0))
        errx(1, "the connection has ended");
}

static void exchange_often(const int ends[2]) {
    for (int step = 0; step < 2 * EXCHANGES; step++) {
        measured_send(ends[step % 2]);
        measured_recv(ends[1 - step % 2]);
    }
}

/* The second line that starts with "Tcp:" has the counts. */
static long kernel_segments(void) {
    FILE *counters = fopen("/proc/net/snmp", "r");
    long segments = -1;
    for (char line[1024]; counters && fgets(line, sizeof line, counters);)
        sscanf(line, "Tcp: %*d %*d %*d %*d %*d %*d %*d %*d %*d %ld", &segments);
    check(segments, "/proc/net/snmp");
    fclose(counters);
    return segments;
}

static void join(int listener, struct sockaddr_in address, int ends[2]) {
    ends[0] = dial(SOCK_STREAM, address);
    ends[1] = check(accept(listener, NULL, NULL), "accept");
    for (int64_t end = now() + (int64_t)PATIENCE * SECOND; now() < end;) {
        long before = kernel_segments();
        exchange_often(ends);
        if (kernel_segments() == before)
            return;
    }
    errx(1, "the kernel still carries the connection");
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: neighbours count|idle PORT NUMBER");
    struct sockaddr_in address = endpoint("127.0.0.1", argv[2]);
    int listener = open_socket(SOCK_STREAM), ends[2], number = atoi(argv[3]);
    check(bind(listener, (struct sockaddr *)&address, sizeof address), "bind");
    check(listen(listener, 1), "listen");
    if (is(argv[1], "idle")) {
        for (char line[32]; fgets(line, sizeof line, stdin); report("ready", 1))
            for (int left = number; left--;)
                join(listener, address, ends);
        return 0;
    }
    join(listener, address, ends);
    CALLGRIND_START_INSTRUMENTATION;
    CALLGRIND_TOGGLE_COLLECT;
    for (int round = 0; round < number; round++) {
        exchange_often(ends);
        CALLGRIND_DUMP_STATS_AT("traffic");
    }
    report("messages", 2 * EXCHANGES);
}
