/* The nanoseconds inside one send and one recv, against an echo server.
 *
 *   timed udp|tcp ADDRESS PORT SECONDS CORE
 *
 * Once the socket is in use, the calling thread moves to CORE and leaves the others behind, so that
 * the thread which runs the card cannot interrupt a call.
 */
#include "probe.h"

#include <sched.h>

enum { WARM_UP = 200, MOST = 100 * 1000, PAUSE = 300 * MICROSECOND };

static int64_t nothing[MOST], sends[MOST], receives[MOST];

/* The mean of the middle half. Like a median it ignores calls that had to wait, but it can be finer
 * than the clock's resolution. */
static double middle_mean(int64_t *samples, int count) {
    double sum = 0;
    int first = count / 4, end = count - first;
    qsort(samples, count, sizeof *samples, ascending);
    for (int i = first; i < end; i++)
        sum += samples[i];
    return sum / (end - first);
}

static void move_to(int core) {
    cpu_set_t cores;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    check(sched_setaffinity(0, sizeof cores, &cores), "sched_setaffinity");
}

int main(int argc, char **argv) {
    if (argc != 6)
        errx(2, "usage: timed udp|tcp ADDRESS PORT SECONDS CORE");
    int fd = dial(kind_of(argv[1]), endpoint(argv[2], argv[3])), count = 0;
    exchange(fd, 0);
    move_to(atoi(argv[5]));
    for (int round = 0; round < WARM_UP; round++)
        exchange(fd, 0);
    int64_t end = now() + atol(argv[4]) * SECOND / 4;
    for (; count < MOST && now() < end; count++) {
        char message[MESSAGE] = {0};
        int64_t first = now(), before_send = now();
        send_message(fd, message);
        int64_t after_send = now();
        spin_until(after_send + PAUSE);
        int64_t before_recv = now();
        receive_message(fd, message, 0);
        receives[count] = now() - before_recv;
        sends[count] = after_send - before_send;
        nothing[count] = before_send - first;
    }
    report("send", middle_mean(sends, count) - middle_mean(nothing, count));
    report("recv", middle_mean(receives, count) - middle_mean(nothing, count));
    report("exchanges", count);
}
