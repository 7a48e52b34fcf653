/* Multicast at rising rates, each for a tenth of a second.
 *
 *   multicast send GROUP PORT               prints each step's rate and count, while it can
 *   multicast receive|spin GROUP PORT       prints how many of each step arrived
 */
#include "probe.h"

enum { STEPS = 32, STEP = 100 * MILLISECOND, BATCH = 16, BUFFER = 1 << 20, END = STEPS };
static const double FIRST_RATE = 100e3, GROWTH = 1.2;

static void report_step(const char *name, int step, double value) {
    char full[32];
    snprintf(full, sizeof full, "%s-%d", name, step);
    report(full, value);
}

/* Returns the rate that it reached. */
static double send_step(int fd, int step, double rate) {
    char message[MESSAGE] = {step};
    struct iovec vector = {message, MESSAGE};
    struct mmsghdr batch[BATCH];
    for (int i = 0; i < BATCH; i++)
        batch[i].msg_hdr = (struct msghdr){.msg_iov = &vector, .msg_iovlen = 1};
    int64_t start = now(), sent = 0;
    while (now() - start < STEP) {
        spin_until(start + sent * SECOND / rate);
        sent += check(sendmmsg(fd, batch, BATCH, 0), "sendmmsg");
    }
    double reached = (double)sent * SECOND / (now() - start);
    report_step("sent", step, sent);
    report_step("rate", step, reached);
    return reached;
}

static void send_steps(int fd) {
    set_option(fd, IPPROTO_IP, IP_MULTICAST_LOOP, 0);
    /* Step 0 gives both ends the time to open their rings. */
    for (int round = 0; round < 3; round++)
        send_step(fd, 0, FIRST_RATE / 10);
    double rate = FIRST_RATE;
    for (int step = 1, slow = 0; step < STEPS && slow < 2; step++, rate *= GROWTH) {
        slow = send_step(fd, step, rate) < 0.9 * rate ? slow + 1 : 0;
        usleep(10 * 1000);
    }
    for (int round = 0; round < 10; round++, usleep(5 * 1000))
        send_message(fd, (char[MESSAGE]){END});
}

static void receive_steps(struct sockaddr_in group, int flags) {
    int fd = open_socket(SOCK_DGRAM);
    struct ip_mreq membership = {.imr_multiaddr = group.sin_addr};
    set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, BUFFER);
    check(setsockopt(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, &membership, sizeof membership), "join");
    check(bind(fd, (struct sockaddr *)&group, sizeof group), "bind");
    int64_t received[STEPS] = {0};
    for (char message[MESSAGE]; receive_message(fd, message, flags) && message[0] != END;)
        received[(unsigned char)message[0] % STEPS]++;
    for (int step = 1; step < STEPS; step++)
        report_step("received", step, received[step]);
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: multicast send|receive|spin GROUP PORT");
    struct sockaddr_in group = endpoint(argv[2], argv[3]);
    if (is(argv[1], "send"))
        send_steps(dial(SOCK_DGRAM, group));
    else
        receive_steps(group, is(argv[1], "spin") ? MSG_DONTWAIT : 0);
}
