/* Many checked TCP connections that come and go, among threads, forks and signals.
 *
 *   crowd PATTERN PORT PEER SEED
 *
 * Four threads echo the connections that come to PORT, with epoll. Four more use connections to
 * PEER's PORT, with blocking calls. Each line of input is an order, answered when it is done:
 *
 *   hold COUNT               open or close connections until there are COUNT; each new one is used
 *   churn STEPS MICROS       take STEPS steps in each thread, MICROS apart, under forks and signals
 *
 * The answer is a JSON object of totals. Any error or wrong byte ends the program with status 1.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, MOST_EACH = 1 << 14, BATCH = 4, LONGEST = 40000, FORK_INTERVAL = 100 };

static struct dialler {
    pthread_t thread;
    unsigned random, count, wanted;
    int fds[MOST_EACH];
} diallers[THREADS];

static pthread_t echoers[THREADS];
static int sets[THREADS], listener;
static struct sockaddr_in peer = {.sin_family = AF_INET};
static const char *pattern;
static size_t period;
static unsigned steps, pause_micros;
static atomic_long bytes, dialled, forks, killed, signals, working;

static long check(long result, const char *what) {
    if (result < 0) {
        warn("%s", what);
        _exit(1);
    }
    return result;
}

static void require(bool holds, const char *problem) {
    if (!holds) {
        warnx("%s", problem);
        _exit(1);
    }
}

static void await(int fd, short events) {
    check(TEMP_FAILURE_RETRY(poll(&(struct pollfd){fd, events, 0}, 1, -1)), "poll");
}

static void send_all(int fd, const char *data, size_t len) {
    bytes += len;
    while (len) {
        ssize_t sent = TEMP_FAILURE_RETRY(send(fd, data, len, MSG_NOSIGNAL));
        if (sent < 0 && errno == EAGAIN)
            await(fd, POLLOUT);
        else
            data += check(sent, "send"), len -= sent;
    }
}

static void expect(int fd, const char *data, size_t len) {
    char buffer[LONGEST];
    for (size_t done = 0, got; done < len; done += got) {
        got = check(TEMP_FAILURE_RETRY(recv(fd, buffer + done, len - done, 0)), "recv");
        require(got, "a connection ended early");
    }
    require(!memcmp(buffer, data, len), "wrong bytes came back");
    bytes += len;
}

static void watch(int set, int fd) {
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    check(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

static void echo(int set, int fd) {
    char buffer[LONGEST];
    ssize_t len = TEMP_FAILURE_RETRY(recv(fd, buffer, sizeof buffer, 0));
    if (len == 0 || (len < 0 && errno == ECONNRESET)) {
        /* A forked child may still hold the socket, which would keep it in the set. */
        check(epoll_ctl(set, EPOLL_CTL_DEL, fd, NULL), "epoll_ctl");
        check(close(fd), "close");
    } else if (len > 0 || errno != EAGAIN) {
        bytes += check(len, "recv");
        send_all(fd, buffer, len);
    }
}

static void *run_echoer(void *set) {
    for (struct epoll_event events[64];;) {
        int count = TEMP_FAILURE_RETRY(epoll_wait(*(int *)set, events, 64, -1));
        for (int i = 0; i < check(count, "epoll_wait"); i++) {
            int fd = events[i].data.fd;
            if (fd != listener)
                echo(*(int *)set, fd);
            else if ((fd = accept4(fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0)
                watch(sets[fd % THREADS], fd);
            else if (errno != EAGAIN)
                check(fd, "accept");
        }
    }
    return NULL;
}

/* Has a message echoed on each of `count` connections, all under way at once. */
static void exchange(unsigned *random, const int *fds, unsigned count) {
    size_t starts[BATCH], lens[BATCH];
    for (unsigned i = 0; i < count; i++) {
        starts[i] = rand_r(random) % (period - LONGEST);
        lens[i] = 1 + rand_r(random) % (rand_r(random) % 16 ? 1000 : LONGEST);
        send_all(fds[i], pattern + starts[i], lens[i]);
    }
    for (unsigned i = 0; i < count; i++)
        expect(fds[i], pattern + starts[i], lens[i]);
}

static int dial(unsigned *random) {
    int fd = check(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket");
    check(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "TCP_NODELAY");
    check(setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int)), "SO_KEEPALIVE");
    if (connect(fd, (void *)&peer, sizeof peer) < 0) {
        check(errno == EINTR ? 0 : -1, "connect");
        await(fd, POLLOUT);
    }
    /* After two exchanges Shunt has seen how the echoing end waits, and adopts it too. */
    exchange(random, &fd, 1);
    exchange(random, &fd, 1);
    dialled++;
    return fd;
}

static void hang_up(unsigned *random, int fd) {
    switch (rand_r(random) % 3) {
    case 0:
        check(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, 8), "SO_LINGER");
        break;
    case 1:
        send_all(fd, pattern, 100);
        check(shutdown(fd, SHUT_WR), "shutdown");
        expect(fd, pattern, 100);
    }
    check(close(fd), "close");
}

/* The child leaves at once, runs a program, dies, or uses its parent's connection or its own. */
static void have_child(unsigned *random, int fd) {
    int deed = rand_r(random) % 5, status;
    pid_t child = check(fork(), "fork");
    if (!child) {
        if (deed == 1)
            check(execlp("true", "true", NULL), "exec");
        if (deed == 2)
            exchange(random, &fd, 1);
        if (deed >= 3)
            dial(random);
        if (deed == 4)
            raise(SIGKILL);
        exit(0);
    }
    check(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), "waitpid");
    require(status == (deed == 4 ? SIGKILL : 0), "a child failed");
    forks++;
    killed += deed == 4;
}

static void *run_dialler(void *argument) {
    struct dialler *own = argument;
    unsigned *random = &own->random;
    while (own->count < own->wanted)
        own->fds[own->count++] = dial(random);
    while (own->count > own->wanted)
        hang_up(random, own->fds[--own->count]);
    for (unsigned step = 1; step <= steps; step++) {
        require(own->count >= BATCH, "too few connections to churn");
        int *fds = own->fds + rand_r(random) % (own->count - BATCH + 1);
        exchange(random, fds, BATCH);
        if (rand_r(random) % 4 == 0) {
            hang_up(random, *fds);
            *fds = dial(random);
        }
        if (step % FORK_INTERVAL == 0)
            have_child(random, *fds);
        for (struct timespec left = {0, 1000L * pause_micros}; nanosleep(&left, &left);) {}
    }
    working--;
    return NULL;
}

static void on_signal(int number) { signals += number != 0; }

static void run_diallers(unsigned *random) {
    working = THREADS;
    for (struct dialler *each = diallers; each < diallers + THREADS; each++)
        require(!pthread_create(&each->thread, NULL, run_dialler, each), "no thread");
    while (steps && working) {
        int target = rand_r(random) % THREADS, number = rand_r(random) % 2 ? SIGUSR1 : SIGUSR2;
        pthread_kill(rand_r(random) % 2 ? echoers[target] : diallers[target].thread, number);
        usleep(500 + pause_micros / 4);
    }
    for (struct dialler *each = diallers; each < diallers + THREADS; each++)
        pthread_join(each->thread, NULL);
}

static void start_echoing(void) {
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_port = peer.sin_port};
    listener = check(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket");
    check(setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "TCP_NODELAY");
    check(bind(listener, (void *)&own, sizeof own), "bind");
    for (int i = 0; i < THREADS; i++)
        sets[i] = check(epoll_create1(EPOLL_CLOEXEC), "epoll_create1");
    check(listen(listener, 1024), "listen");
    watch(sets[0], listener);
    for (int i = 0; i < THREADS; i++)
        require(!pthread_create(&echoers[i], NULL, run_echoer, &sets[i]), "no thread");
}

int main(int argc, char **argv) {
    if (argc != 5 || !inet_pton(AF_INET, argv[3], &peer.sin_addr))
        errx(2, "usage: crowd PATTERN PORT PEER SEED");
    int file = check(open(argv[1], O_RDONLY | O_CLOEXEC), argv[1]);
    period = lseek(file, 0, SEEK_END);
    pattern = mmap(NULL, period, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    check(pattern == MAP_FAILED ? -1 : close(file), argv[1]);
    peer.sin_port = htons(atoi(argv[2]));
    unsigned random = atoi(argv[4]), count;
    for (int i = 0; i < THREADS; i++)
        diallers[i].random = rand_r(&random);
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = on_signal}, NULL);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = on_signal, .sa_flags = SA_RESTART}, NULL);
    start_echoing();

    for (char line[100]; fgets(line, sizeof line, stdin); steps = 0) {
        if (sscanf(line, "hold %u", &count) == 1 && count <= THREADS * MOST_EACH)
            for (int i = 0; i < THREADS; i++)
                diallers[i].wanted = (count + i) / THREADS;
        else if (sscanf(line, "churn %u %u", &steps, &pause_micros) != 2)
            errx(2, "not an order: %s", line);
        run_diallers(&random);
        printf("{\"bytes\": %ld, \"dialled\": %ld, \"forks\": %ld, \"killed\": %ld, "
               "\"signals\": %ld}\n",
               bytes, dialled, forks, killed, signals);
        fflush(stdout);
    }
}
