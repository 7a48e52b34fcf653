/* A faulty Ethernet link: a tap called wire0 in each of two network namespaces.
 *
 *   link NAMESPACE NAMESPACE [NAME=VALUE]...
 *
 *   rate=BITS        per second, each way
 *   delay=MICROS     each way
 *   queue=MICROS     a frame that would wait longer for its turn is dropped
 *   loss=CHANCE, duplication=CHANCE
 *   reordering=CHANCE    such a frame takes up to twice as long
 *   blackout=MICROS  how long nothing passes after SIGUSR1
 *   seed=NUMBER
 *
 * Only TCP over IPv4 meets the faults. When standard input ends, it prints what it did as JSON.
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

/* Frames that are due within this many microseconds leave together, which saves wake-ups. */
enum { LONGEST_FRAME = 1514, TICK = 100 };

struct frame {
    struct frame *earlier, *later;
    double due;
    ssize_t len;
    unsigned char bytes[LONGEST_FRAME];
};

/* One direction. `line` is the head of a ring of the frames under way, in order of arrival. */
static struct way {
    int from, to;
    unsigned short random[3];
    double busy_until;
    struct frame line;
} ways[2];

static double rate = 1e8, delay, queue = 1e4, loss, duplication, reordering, blackout, seed;
static double dark_until;
static long lost, duplicated, reordered, overflowed, blacked_out;
static volatile sig_atomic_t darken;

static int check(int result, const char *what) {
    if (result < 0)
        err(1, "%s", what);
    return result;
}

static double micros(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int open_tap(const char *namespace) {
    struct ifreq request = {.ifr_name = "wire0", .ifr_flags = IFF_TAP | IFF_NO_PI};
    int home = check(open("/proc/self/ns/net", O_RDONLY), "own namespace");
    check(setns(check(open(namespace, O_RDONLY), namespace), CLONE_NEWNET), namespace);
    int tap = check(open("/dev/net/tun", O_RDWR | O_NONBLOCK), "/dev/net/tun");
    check(ioctl(tap, TUNSETIFF, &request), "TUNSETIFF");
    check(setns(home, CLONE_NEWNET), "own namespace");
    return tap;
}

static bool happens(struct way *way, double chance, long *count) {
    bool does = erand48(way->random) < chance;
    *count += does;
    return does;
}

static void schedule(struct way *way, const struct frame *frame, double due) {
    struct frame *copy = malloc(sizeof *copy), *earlier = way->line.earlier;
    check(copy ? 0 : -1, "malloc");
    while (earlier != &way->line && earlier->due > due)
        earlier = earlier->earlier;
    *copy = *frame;
    copy->due = due, copy->earlier = earlier, copy->later = earlier->later;
    copy->later->earlier = earlier->later = copy;
}

static void admit(struct way *way, const struct frame *frame, double now) {
    bool is_tcp = frame->bytes[12] == 8 && frame->bytes[13] == 0 && frame->bytes[23] == 6;
    double start = way->busy_until > now ? way->busy_until : now;
    if (!is_tcp) {
        schedule(way, frame, now);
    } else if (now < dark_until) {
        blacked_out++;
    } else if (start - now > queue) {
        overflowed++;
    } else {
        way->busy_until = start + frame->len * 8e6 / rate;
        if (happens(way, loss, &lost))
            return;
        double late = happens(way, reordering, &reordered) ? erand48(way->random) * delay : 0;
        schedule(way, frame, way->busy_until + delay + late);
        if (happens(way, duplication, &duplicated))
            schedule(way, frame, way->busy_until + delay);
    }
}

/* Returns how long it is until the next frame is due. */
static double deliver(struct way *way, double now) {
    for (struct frame *first; (first = way->line.later) != &way->line; free(first)) {
        if (first->due > now)
            return first->due - now;
        if (write(way->to, first->bytes, first->len) < 0)
            lost++;
        way->line.later = first->later;
        first->later->earlier = &way->line;
    }
    return 1e6;
}

static void set(const char *setting) {
#define KNOB(name) {#name "=", &name}
    static const struct {
        const char *prefix;
        double *value;
    } knobs[] = {KNOB(rate),        KNOB(delay),      KNOB(queue),    KNOB(loss),
                 KNOB(duplication), KNOB(reordering), KNOB(blackout), KNOB(seed)};
    for (size_t i = 0; i < sizeof knobs / sizeof *knobs; i++)
        if (!strncmp(setting, knobs[i].prefix, strlen(knobs[i].prefix))) {
            *knobs[i].value = atof(setting + strlen(knobs[i].prefix));
            return;
        }
    errx(2, "%s is not a setting", setting);
}

static void on_signal(int number) { darken = number; }

int main(int argc, char **argv) {
    if (argc < 3)
        errx(2, "usage: link NAMESPACE NAMESPACE [NAME=VALUE]...");
    for (int i = 3; i < argc; i++)
        set(argv[i]);
    signal(SIGUSR1, on_signal);
    prctl(PR_SET_TIMERSLACK, 1000);
    for (int side = 0; side < 2; side++) {
        struct way *way = &ways[side];
        way->from = ways[!side].to = open_tap(argv[1 + side]);
        way->line.earlier = way->line.later = &way->line;
        way->random[1] = seed, way->random[2] = side + 1;
    }
    puts("ready");
    fflush(stdout);

    struct pollfd waits[] = {{ways[0].from, POLLIN, 0}, {ways[1].from, POLLIN, 0}, {0, 0, 0}};
    while (!waits[2].revents) {
        double now = micros(), pause = 999999;
        if (darken)
            darken = 0, dark_until = now + blackout;
        for (struct way *way = ways; way < ways + 2; way++) {
            double next = deliver(way, now);
            pause = next < pause ? next : pause;
        }
        for (struct way *way = ways; way < ways + 2; way++)
            for (struct frame frame; (frame.len = read(way->from, frame.bytes, LONGEST_FRAME)) > 0;) {
                admit(way, &frame, now);
                pause = delay < pause ? delay : pause;
            }
        ppoll(waits, 3, &(struct timespec){.tv_nsec = 1000 * (pause > TICK ? pause : TICK)}, NULL);
    }
    printf("{\"lost\": %ld, \"duplicated\": %ld, \"reordered\": %ld, \"overflowed\": %ld, "
           "\"blacked_out\": %ld}\n",
           lost, duplicated, reordered, overflowed, blacked_out);
}
