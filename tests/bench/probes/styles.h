/* The ways in which programs send and receive, for counted.c. Each style is a pair of measured
 * functions. The second makes no wait, and returns how many bytes of the echo it got. */
#include <netinet/ip.h>
#include <poll.h>
#include <sys/select.h>

#define MEASURED __attribute__((noipa)) static

enum { BATCH = 16, FIRST_PIECE = 8 };
/* A connection stands for all three kinds of socket. */
enum line_kind { CONNECTED, UNCONNECTED, WITH_PKTINFO, LINE_KINDS };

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

/* As a QUIC server does, these two name the peer, mark what is sent and ask where the reply came. */
MEASURED long measured_send_control(void) {
    static struct {
        struct cmsghdr header;
        int class;
    } mark = {{CMSG_LEN(sizeof(int)), IPPROTO_IP, IP_TOS}, IPTOS_ECN_ECT0};
    struct iovec whole = {request, length};
    struct msghdr header = {&server, sizeof server, &whole, 1, &mark, sizeof mark, 0};
    return sendmsg(line, &header, 0);
}

MEASURED long measured_receive_control(void) {
    static struct cmsghdr room[4];
    struct sockaddr_in from;
    struct iovec whole = {reply, length};
    struct msghdr header = {&from, sizeof from, &whole, 1, room, sizeof room, 0};
    long got = recvmsg(line, &header, 0);
    if (got > 0 && header.msg_controllen != CMSG_SPACE(sizeof(struct in_pktinfo)))
        errx(1, "the control message is missing");
    return got;
}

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
    enum line_kind line_kind;
    bool is_in_set;
} styles[] = {
    {"named", measured_sendto, measured_recvfrom, MESSAGE, 1, UNCONNECTED, false},
    {"control", measured_send_control, measured_receive_control, MESSAGE, 1, WITH_PKTINFO, false},
    {"message", measured_sendmsg, measured_recvmsg, MESSAGE, 1, CONNECTED, false},
    {"batch", measured_sendmmsg, measured_recvmmsg, MESSAGE, BATCH, CONNECTED, false},
    {"epoll", measured_write, measured_epoll, MESSAGE, 1, CONNECTED, true},
    {"idle", measured_write, read_and_idle, MESSAGE, 1, CONNECTED, true},
    {"poll", measured_write, measured_poll, MESSAGE, 1, CONNECTED, false},
    {"select", measured_write, measured_select, MESSAGE, 1, CONNECTED, false},
    {"long", measured_write, measured_read, 1200, 1, CONNECTED, false},
    {"bulk", measured_write, measured_read, LONGEST_MESSAGE, 1, CONNECTED, false},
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
