/* The ways in which programs send and receive, for counted.c. Each style is a pair of measured
 * functions. The second makes no wait, and returns how many bytes of the echo it got. */
#include <netinet/ip.h>
#include <poll.h>
#include <sys/select.h>

#define MEASURED __attribute__((noipa)) static

enum { BATCH = 16, FIRST_PIECE = 8 };
/* A connection stands for all kinds of socket but the last, which is BATCH connected ones. */
enum line_kind { CONNECTED, UNCONNECTED, WITH_PKTINFO, WITH_TIMESTAMP, MANY };

/* The socket in use, the epoll set that it may be in, and the length of its messages. */
static int line, line_set, length;
/* The sockets of a style that has MANY, and how much of its echo each has had. */
static int many[BATCH];
static long got_by[BATCH];
static struct any_endpoint server;
static char request[LONGEST_MESSAGE], reply[LONGEST_MESSAGE];
static struct iovec request_pieces[2], reply_pieces[BATCH][2];
static struct mmsghdr requests[BATCH], replies[BATCH];

MEASURED long measured_write(void) { return write(line, request, length); }

MEASURED long measured_read(void) { return read(line, reply, length); }

MEASURED long measured_sendto(void) {
    return sendto(line, request, length, 0, (struct sockaddr *)&server.address, server.len);
}

MEASURED long measured_recvfrom(void) {
    struct sockaddr_in6 from;
    return recvfrom(line, reply, length, 0, (struct sockaddr *)&from, &(socklen_t){sizeof from});
}

MEASURED long measured_sendmsg(void) { return sendmsg(line, &requests->msg_hdr, 0); }

MEASURED long measured_recvmsg(void) { return recvmsg(line, &replies->msg_hdr, 0); }

/* The control messages to send, and how many bytes of them each echo must bring. */
static struct cmsghdr mark[2], source[3];
static size_t pktinfo_space;

static inline long send_with(struct cmsghdr *control) {
    struct iovec whole = {request, length};
    struct msghdr header = {&server.address, server.len, &whole, 1, control, 0, 0};
    header.msg_controllen = CMSG_ALIGN(control->cmsg_len);
    return sendmsg(line, &header, 0);
}

static inline long receive_with(size_t space) {
    static struct cmsghdr room[4];
    struct sockaddr_in6 from;
    struct iovec whole = {reply, length};
    struct msghdr header = {&from, sizeof from, &whole, 1, room, sizeof room, 0};
    long got = recvmsg(line, &header, 0);
    if (got > 0 && header.msg_controllen != space)
        errx(1, "the control message is missing");
    return got;
}

/* As a QUIC server does, these name the peer, mark what is sent or choose its source, and ask where
 * or when the reply came. */
MEASURED long measured_send_control(void) { return send_with(mark); }

MEASURED long measured_receive_control(void) { return receive_with(pktinfo_space); }

MEASURED long measured_send_source(void) { return send_with(source); }

MEASURED long measured_receive_stamp(void) {
    return receive_with(CMSG_SPACE(sizeof(struct timespec)));
}

/* `connected` is a socket of the family in use, and lends its address as the source. */
static void prepare_controls(int connected) {
    struct sockaddr_in6 own;
    check(getsockname(connected, (struct sockaddr *)&own, &(socklen_t){sizeof own}), "getsockname");
    if (own.sin6_family == AF_INET6) {
        struct in6_pktinfo info = {own.sin6_addr, 0};
        *mark = (struct cmsghdr){CMSG_LEN(sizeof(int)), IPPROTO_IPV6, IPV6_TCLASS};
        *source = (struct cmsghdr){CMSG_LEN(sizeof info), IPPROTO_IPV6, IPV6_PKTINFO};
        memcpy(source + 1, &info, sizeof info);
    } else {
        struct in_pktinfo info = {0};
        memcpy(&info.ipi_spec_dst, &own.sin6_flowinfo, sizeof info.ipi_spec_dst);
        *mark = (struct cmsghdr){CMSG_LEN(sizeof(int)), IPPROTO_IP, IP_TOS};
        *source = (struct cmsghdr){CMSG_LEN(sizeof info), IPPROTO_IP, IP_PKTINFO};
        memcpy(source + 1, &info, sizeof info);
    }
    memcpy(mark + 1, &(int){IPTOS_ECN_ECT0}, sizeof(int));
    pktinfo_space = CMSG_ALIGN(source->cmsg_len);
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

static long write_many(void) {
    long sent = 0;
    for (int index = 0; index < BATCH; index++) {
        got_by[index] = 0;
        sent += write(many[index], request, length);
    }
    return sent;
}

static inline long read_one_of_many(int index) {
    return got_by[index] = read(many[index], reply + index * MESSAGE, MESSAGE);
}

MEASURED long measured_epoll_many(void) {
    struct epoll_event events[BATCH];
    long got = 0;
    for (int index = 0, ready = epoll_wait(line_set, events, BATCH, 0); index < ready; index++)
        got += read_one_of_many(events[index].data.u32);
    return got;
}

MEASURED long measured_select_many(void) {
    static fd_set readable;
    long got = 0;
    for (int index = 0; index < BATCH; index++)
        FD_SET(many[index], &readable);
    check(select(many[BATCH - 1] + 1, &readable, NULL, NULL, &(struct timeval){0, 0}), "select");
    for (int index = 0; index < BATCH; index++)
        got += FD_ISSET(many[index], &readable) ? read_one_of_many(index) : 0;
    return got;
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
    {"stamped", measured_send_source, measured_receive_stamp, MESSAGE, 1, WITH_TIMESTAMP, false},
    {"message", measured_sendmsg, measured_recvmsg, MESSAGE, 1, CONNECTED, false},
    {"batch", measured_sendmmsg, measured_recvmmsg, MESSAGE, BATCH, CONNECTED, false},
    {"epoll", measured_write, measured_epoll, MESSAGE, 1, CONNECTED, true},
    {"idle", measured_write, read_and_idle, MESSAGE, 1, CONNECTED, true},
    {"poll", measured_write, measured_poll, MESSAGE, 1, CONNECTED, false},
    {"select", measured_write, measured_select, MESSAGE, 1, CONNECTED, false},
    {"epoll-many", write_many, measured_epoll_many, MESSAGE, BATCH, MANY, true},
    {"select-many", write_many, measured_select_many, MESSAGE, BATCH, MANY, false},
    {"long", measured_write, measured_read, 1200, 1, CONNECTED, false},
    {"bulk", measured_write, measured_read, LONGEST_MESSAGE, 1, CONNECTED, false},
};

/* A 6 after a style's name asks for IPv6. */
static bool is_for_ipv6(const char *name) { return strchr(name, '6'); }

static const struct style *style_named(const char *name) {
    size_t len = strcspn(name, "6");
    for (size_t index = 0; index < sizeof styles / sizeof *styles; index++)
        if (strlen(styles[index].name) == len && !strncmp(styles[index].name, name, len))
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

static void read_rest(int fd, char *bytes, long got, long whole) {
    while (got < whole) {
        if (check(poll(&(struct pollfd){fd, POLLIN, 0}, 1, 20 * 1000), "poll") == 0)
            errx(1, "no echo has come");
        got += check(read(fd, bytes + got, whole - got), "read");
    }
}

/* Waits for all of the echo but the `got` bytes that have come, and checks it. */
static void finish_echo(const struct style *style, long got) {
    if (style->line_kind == MANY)
        for (int index = 0; index < BATCH; index++)
            read_rest(many[index], reply + index * length, got_by[index], length);
    else
        read_rest(line, reply, got, length * style->messages);
    for (int index = 0; index < style->messages; index++)
        if (memcmp(reply + index * length, request, length))
            errx(1, "the echo differs");
}
