/* Exchanges a second, from threads that each block on a connection of their own.
 *
 *   threads ADDRESS PORT SECONDS THREADS [poll]
 *
 * With `poll`, half of them wait in that and not in recv.
 */
#include "probe.h"

#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>

enum { MOST = 1024, WARM_UP = 200 * MILLISECOND };

static int64_t start, end;
static atomic_long total;
static bool polls;

static void exchange_once(int fd) {
    char message[MESSAGE] = {0};
    send_message(fd, message);
    if (polls && fd % 2)
        check(poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1), "poll");
    if (!receive_message(fd, message, 0))
        errx(1, "the server has gone");
}

static void *keep_busy(void *fd) {
    long count = 0;
    for (int64_t time; (time = now()) < end; count += time >= start)
        exchange_once((intptr_t)fd);
    total += count;
    return NULL;
}

int main(int argc, char **argv) {
    if (argc < 5 || argc > 6 || atoi(argv[4]) > MOST)
        errx(2, "usage: threads ADDRESS PORT SECONDS THREADS [poll]");
    polls = argc == 6;
    static pthread_t threads[MOST];
    int count = atoi(argv[4]);
    start = now() + WARM_UP;
    end = start + atol(argv[3]) * SECOND;
    for (int i = 0; i < count; i++) {
        intptr_t fd = dial(SOCK_STREAM, endpoint(argv[1], argv[2]));
        if ((errno = pthread_create(&threads[i], NULL, keep_busy, (void *)fd)))
            err(1, "pthread_create");
    }
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    report("rate", total / atof(argv[3]));
}
