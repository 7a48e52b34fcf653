/* The ways in which programs send and receive, for counted.c. Each style is a pair of measured
 * functions. The second makes no wait, and returns how many bytes of the echo it got. */
#include <poll.h>
#include <sys/select.h>

#define MEASURED __attribute__((noipa)) static

enum { BATCH = 16, FIRST_PIECE = 8 };

/* The socket in use, the epoll set that it may be in, and the length of its messages. */
static int line, line_set, length;
static struct sockaddr_in server;
static char request[LONGEST_MESSAGE], reply[LONGEST_MESSAGE];
static struct iovec request_pieces[2], reply_pieces[BATCH][2];
static struct mmsghdr requests[BATCH], replies[BATCH];

MEASURED long measured_write(void) { return write(line, request, length); }

MEASURED long measured_read(void) { return read(line, reply, length); }

MEASURED long measured_sendto(void) {
    return sendto(line, request, length, 0, (struct sockaddr *)&server, sizeof server);
}

MEASURED long measured_recvfrom(void) {
    struct sockaddr_in from;
    return recvfrom(line, reply, length, 0, (struct sockaddr *)&from, &(socklen_t){sizeof from});
}

MEASURED long measured_sendmsg(void) { return sendmsg(line, &requests->msg_hdr, 0); }

MEASURED long measured_recvmsg(void) { return recvmsg(line, &replies->msg_hdr, 0); }

MEASURED long measured_sendmmsg(void) { return length * sendmmsg(line, requests, BATCH, 0); }

MEASURED long measured_recvmmsg(void) { return length * recvmmsg(line, replies, BATCH, 0, NULL); }

MEASURED long measured_epoll(void) {
    struct epoll_event event;
    return epoll_wait(line_set, &event, 1, 0) == 1 ? read(line, reply, length) : 0;
}

MEASURED long measured_poll(void) {
    struct pollfd entry = {line, POLLIN, 0};
    return poll(&entry, 1, 0) == 1 ? read(line, reply, length) : 0;
}

MEASURED long measured_select(void) {
    static fd_set readable;
    FD_SET(line, &readable);
    int ready = select(line + 1, &readable, NULL, NULL, &(struct timeval){0, 0});
    return ready == 1 ? read(line, reply, length) : 0;
}

MEASURED long measured_idle_epoll(void) {
    struct epoll_event event;
    return epoll_wait(line_set, &event, 1, 0);
}

MEASURED long measured_idle_recv(void) { return recv(line, reply, length, MSG_DONTWAIT); }

/* Ends with two calls that find nothing. */
static long read_and_idle(void) {
    long got = measured_epoll();
    if (got == length && (measured_idle_epoll() != 0 || measured_idle_recv() != -1))
        errx(1, "there is more than the echo");
    return got;
}

static const struct style {
    const char *name;
    long (*send)(void), (*receive)(void);
    int length, messages;
    bool is_unconnected, is_in_set;
} styles[] = {
    {"named", measured_sendto, measured_recvfrom, MESSAGE, 1, true, false},
    {"message", measured_sendmsg, measured_recvmsg, MESSAGE, 1, false, false},
    {"batch", measured_sendmmsg, measured_recvmmsg, MESSAGE, BATCH, false, false},
    {"epoll", measured_write, measured_epoll, MESSAGE, 1, false, true},
    {"idle", measured_write, read_and_idle, MESSAGE, 1, false, true},
    {"poll", measured_write, measured_poll, MESSAGE, 1, false, false},
    {"select", measured_write, measured_select, MESSAGE, 1, false, false},
    {"long", measured_write, measured_read, 1200, 1, false, false},
    {"bulk", measured_write, measured_read, LONGEST_MESSAGE, 1, false, false},
};

static const struct style *style_named(const char *name) {
    for (size_t index = 0; index < sizeof styles / sizeof *styles; index++)
        if (is(styles[index].name, name))
            return &styles[index];
    errx(2, "no style is called %s", name);
}

static struct msghdr in_two_pieces(char *bytes, struct iovec pieces[2]) {
    pieces[0] = (struct iovec){bytes, FIRST_PIECE};
    pieces[1] = (struct iovec){bytes + FIRST_PIECE, MESSAGE - FIRST_PIECE};
    return (struct msghdr){.msg_iov = pieces, .msg_iovlen = 2};
}

static void prepare_request(int filler, bool is_held) {
    memset(request, filler, length);
    memcpy(request, &(struct frame_header){length, is_held}, sizeof(struct frame_header));
    for (int index = 0; index < BATCH; index++) {
        requests[index].msg_hdr = in_two_pieces(request, request_pieces);
        replies[index].msg_hdr = in_two_pieces(reply + index * MESSAGE, reply_pieces[index]);
    }
}

/* Waits for all of the echo but the first `got` bytes, and checks it. */
static void finish_echo(long got, int messages) {
    while (got < length * messages) {
        if (check(poll(&(struct pollfd){line, POLLIN, 0}, 1, 20 * 1000), "poll") == 0)
            errx(1, "no echo has come");
        got += check(read(line, reply + got, length * messages - got), "read");
    }
    for (int index = 0; index < messages; index++)
        if (memcmp(reply + index * length, request, length))
            errx(1, "the echo differs");
}
