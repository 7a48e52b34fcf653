/* One end of a TCP stream whose every byte is checked against a shared, repeating pattern.
 *
 *   stream PATTERN listen|connect ADDRESS PORT [OPTION]...
 *
 *   --send BYTES     stop sending after BYTES; by default, when standard input ends
 *   --echo           send as many bytes as have arrived
 *   --quiet          send nothing, but stay open until the peer has finished
 *   --bursts BYTES   send up to BYTES at random, then wait for as many to arrive
 *   --hand-back N    after one data call in N, make a call that only the kernel can serve
 *   --switch N       after one data call in N, make a call that takes bytes out of shared memory
 *   --deaf           never receive
 *   --naps BYTES,MS  sleep for MS milliseconds each time that BYTES more have been received
 *   --congestion NAME    the congestion control to ask for
 *   --ledger FILE    keep the counts of bytes sent and received in FILE, as two 64-bit words
 *
 * Exits with 0 once both directions have ended in order, and with 1 on any error or wrong byte.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHUNK = 128 * 1024 };

struct ledger {
    volatile uint64_t sent, received;
};

static struct ledger *ledger = &(struct ledger){0};
static const char *pattern, *congestion;
static uint64_t period, total = UINT64_MAX, burst, hand_back_odds, switch_odds, nap_bytes, nap_millis;
static bool echo, quiet, deaf;

static long check(long result, const char *what) {
    if (result < 0)
        err(1, "%s, with %" PRIu64 " sent and %" PRIu64 " received", what, ledger->sent,
            ledger->received);
    return result;
}

static uint64_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void *map(const char *path, int protection, uint64_t *size) {
    struct stat status;
    int fd = check(open(path, O_RDWR), path);
    check(fstat(fd, &status), path);
    void *memory = mmap(NULL, status.st_size, protection, MAP_SHARED, fd, 0);
    check(memory == MAP_FAILED ? -1 : close(fd), path);
    if (size)
        *size = status.st_size;
    return memory;
}

static int open_stream(bool listens, const char *host, int port) {
    struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = htons(port)};
    struct sockaddr_in6 v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)};
    bool is_v4 = inet_pton(AF_INET, host, &v4.sin_addr);
    if (!is_v4 && !inet_pton(AF_INET6, host, &v6.sin6_addr))
        errx(2, "%s is not an address", host);
    struct sockaddr *address = is_v4 ? (void *)&v4 : (void *)&v6;
    socklen_t len = is_v4 ? sizeof v4 : sizeof v6;

    int fd = check(socket(address->sa_family, SOCK_STREAM, 0), "socket");
    check(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "TCP_NODELAY");
    if (congestion)
        check(setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, congestion, strlen(congestion)), congestion);
    if (!listens) {
        check(connect(fd, address, len), "connect");
        return fd;
    }
    check(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), "SO_REUSEADDR");
    check(bind(fd, address, len), "bind");
    check(listen(fd, 1), "listen");
    int accepted = check(accept(fd, NULL, NULL), "accept");
    close(fd);
    return accepted;
}

static void maybe_hand_back(int fd) {
    int queue;
    if (hand_back_odds && random() % hand_back_odds == 0 &&
        getsockopt(fd, IPPROTO_TCP, TCP_REPAIR_QUEUE, &queue, &(socklen_t){sizeof queue}) == 0)
        errx(1, "the program can see that its socket is in repair mode");
    if (!switch_odds || random() % switch_odds != 0)
        return;
    /* The first moves only this direction to the kernel, and the second the whole connection. */
    if (random() % 2)
        check(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){32768 + random() % 100000}, sizeof(int)), "SO_SNDBUF");
    else if (recv(fd, &queue, 1, MSG_OOB) >= 0)
        errx(1, "there is urgent data");
}

/* How much the next call moves. With --bursts it is random, to vary the timing. */
static uint64_t call_size(uint64_t offset) {
    return min(burst ? 1 + random() % burst : CHUNK, min(CHUNK, period - offset % period));
}

static void send_some(int fd, uint64_t limit) {
    uint64_t len = min(call_size(ledger->sent), limit - ledger->sent);
    ssize_t sent = send(fd, pattern + ledger->sent % period, len, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0 || errno != EAGAIN)
        ledger->sent += check(sent, "send");
    maybe_hand_back(fd);
}

/* Returns false at the end of the stream. */
static bool receive_some(int fd) {
    static char buffer[CHUNK];
    ssize_t len = recv(fd, buffer, call_size(ledger->received), MSG_DONTWAIT);
    if (len < 0 && errno == EAGAIN)
        return true;
    if (memcmp(buffer, pattern + ledger->received % period, check(len, "recv")))
        errx(1, "wrong bytes among the %zd at offset %" PRIu64, len, ledger->received);
    if (nap_bytes && ledger->received % nap_bytes + len >= nap_bytes)
        usleep(1000 * nap_millis);
    ledger->received += len;
    maybe_hand_back(fd);
    return len > 0;
}

static void carry(int fd) {
    bool sending = true, receiving = !deaf;
    uint64_t limit = 0;
    while (sending || receiving) {
        if (echo)
            limit = quiet ? 0 : ledger->received;
        else if (!burst)
            limit = total;
        else if (ledger->received == limit)
            limit += 1 + random() % burst;
        limit = min(limit, total);

        if (sending && ledger->sent == (echo && !receiving ? limit : total)) {
            check(shutdown(fd, SHUT_WR), "shutdown");
            sending = false;
            continue;
        }
        struct pollfd waits[] = {
            {.fd = fd, .events = (receiving ? POLLIN : 0) | (ledger->sent < limit ? POLLOUT : 0)},
            {.fd = total == UINT64_MAX && !echo ? STDIN_FILENO : -1},
        };
        check(poll(waits, 2, -1), "poll");
        if (receiving && waits[0].revents & (POLLIN | POLLERR))
            receiving = receive_some(fd);
        if (ledger->sent < limit && waits[0].revents & (POLLOUT | POLLERR))
            send_some(fd, limit);
        if (waits[1].revents)
            total = ledger->sent;
    }
}

int main(int argc, char **argv) {
    static const struct option options[] = {
        {"send", required_argument, NULL, 's'},      {"echo", no_argument, NULL, 'e'},
        {"bursts", required_argument, NULL, 'b'},    {"deaf", no_argument, NULL, 'd'},
        {"hand-back", required_argument, NULL, 'h'}, {"ledger", required_argument, NULL, 'l'},
        {"quiet", no_argument, NULL, 'q'},           {"naps", required_argument, NULL, 'n'},
        {"congestion", required_argument, NULL, 'c'}, {"switch", required_argument, NULL, 'w'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        switch (option) {
        case 's': total = strtoull(optarg, NULL, 10); break;
        case 'e': echo = true; break;
        case 'q': echo = quiet = true; break;
        case 'b': burst = strtoull(optarg, NULL, 10); break;
        case 'c': congestion = optarg; break;
        case 'd': deaf = true; break;
        case 'n': sscanf(optarg, "%" SCNu64 ",%" SCNu64, &nap_bytes, &nap_millis); break;
        case 'h': hand_back_odds = strtoull(optarg, NULL, 10); break;
        case 'w': switch_odds = strtoull(optarg, NULL, 10); break;
        case 'l': ledger = map(optarg, PROT_READ | PROT_WRITE, NULL); break;
        default: return 2;
        }
    }
    if (argc - optind != 4)
        errx(2, "usage: stream PATTERN listen|connect ADDRESS PORT [OPTION]...");
    argv += optind;
    pattern = map(argv[0], PROT_READ, &period);

    int fd = open_stream(!strcmp(argv[1], "listen"), argv[2], atoi(argv[3]));
    carry(fd);
    return check(close(fd), "close");
}
