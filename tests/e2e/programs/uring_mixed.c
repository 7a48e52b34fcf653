/* An echo server with an io_uring, which moves its data through libc until it has echoed "switch".
 *
 *     uring_mixed tcp|udp PORT RING WAY
 *
 * RING says how the ring is made and entered:
 *   liburing  through liburing, as MariaDB does
 *   syscall   through syscall(), as libuv does
 *   polled    the same, with a kernel thread that takes the submissions
 *
 * Before the switch, the ring reads a file at each message, unless it is polled. WAY is what follows:
 *   data        the ring receives and sends
 *   late        the same, and the ring is not made before the switch
 *   registered  the same, on a registered file
 *   wait        the ring waits for an epoll set that has the socket
 *   control     the ring changes that set at each message, with and without errors
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <liburing.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct io_uring ring;
static const char *kind, *way;
static int fd, set;
static char message[2048];
static struct sockaddr_in from;

static int is(const char *given, const char *name) { return !strcmp(given, name); }

static void make_ring(void) {
    struct io_uring_params parameters = {.flags = is(kind, "polled") ? IORING_SETUP_SQPOLL : 0};
    int result = is(kind, "liburing")
                     ? io_uring_queue_init(8, &ring, 0)
                     : io_uring_queue_mmap(ring.ring_fd = syscall(SYS_io_uring_setup, 8, &parameters),
                                           &parameters, &ring);
    if (result)
        errx(1, "io_uring: %s", strerror(-result));
}

static void submit(void) {
    if (is(kind, "liburing"))
        return (void)io_uring_submit(&ring);
    struct io_uring_sq *queue = &ring.sq;
    unsigned count = queue->sqe_tail - queue->sqe_head;
    for (; queue->sqe_head != queue->sqe_tail; queue->sqe_head++)
        queue->array[queue->sqe_head & *queue->kring_mask] = queue->sqe_head & *queue->kring_mask;
    __atomic_store_n(queue->ktail, queue->sqe_tail, __ATOMIC_SEQ_CST);
    if (!is(kind, "polled"))
        syscall(SYS_io_uring_enter, ring.ring_fd, count, 0, 0, NULL, 0);
    else if (__atomic_load_n(queue->kflags, __ATOMIC_SEQ_CST) & IORING_SQ_NEED_WAKEUP)
        syscall(SYS_io_uring_enter, ring.ring_fd, count, 0, IORING_ENTER_SQ_WAKEUP, NULL, 0);
}

static struct io_uring_cqe next_completion(void) {
    struct io_uring_cqe *completion;
    while (io_uring_peek_cqe(&ring, &completion))
        syscall(SYS_io_uring_enter, ring.ring_fd, 0, 1, IORING_ENTER_GETEVENTS, NULL, 0);
    struct io_uring_cqe copy = *completion;
    io_uring_cqe_seen(&ring, completion);
    return copy;
}

static int complete(void) {
    submit();
    int result = next_completion().res;
    if (result < 0)
        errx(1, "a request failed: %s", strerror(-result));
    return result;
}

/* Returns whether the message was "switch". */
static int echo_through_libc(void) {
    socklen_t from_len = sizeof from;
    ssize_t len = recvfrom(fd, message, sizeof message, 0, (struct sockaddr *)&from, &from_len);
    if (len == 0)
        exit(0);
    if (len < 0 || sendto(fd, message, len, 0, from_len ? (void *)&from : NULL, from_len) != len)
        err(1, "echo");
    return len == 6 && !memcmp(message, "switch", 6);
}

static void echo_through_ring(int file, int flags) {
    struct iovec piece = {message, sizeof message};
    struct msghdr header = {
        .msg_name = &from, .msg_namelen = sizeof from, .msg_iov = &piece, .msg_iovlen = 1};
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
    io_uring_prep_recvmsg(entry, file, &header, 0);
    entry->flags = flags;
    if ((piece.iov_len = complete()) == 0)
        exit(0);
    io_uring_prep_sendmsg(entry = io_uring_get_sqe(&ring), file, &header, 0);
    entry->flags = flags;
    complete();
}

/* One batch takes the socket out of the set, and puts it back with `tag` as its data. */
static void change_set(unsigned tag) {
    const struct {
        int operation, result;
    } steps[] = {
        {EPOLL_CTL_ADD, -EEXIST}, {EPOLL_CTL_DEL, 0}, {EPOLL_CTL_MOD, -ENOENT},
        {EPOLL_CTL_DEL, -ENOENT}, {EPOLL_CTL_ADD, 0}, {EPOLL_CTL_MOD, 0},
    };
    enum { STEPS = sizeof steps / sizeof *steps };
    struct epoll_event stale = {.events = EPOLLOUT}, last = {.events = EPOLLIN, .data.u32 = tag};
    for (int step = 0; step < STEPS; step++) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
        struct epoll_event *event = step == STEPS - 1 ? &last : &stale;
        io_uring_prep_epoll_ctl(entry, set, fd, steps[step].operation, event);
        entry->user_data = step;
    }
    submit();
    for (int count = 0; count < STEPS; count++) {
        struct io_uring_cqe done = next_completion();
        if (done.res != steps[done.user_data].result)
            errx(1, "step %llu gave %d", done.user_data, done.res);
    }
    if (epoll_wait(set, &stale, 1, -1) != 1 || stale.events != EPOLLIN || stale.data.u32 != tag)
        errx(1, "the set reports the wrong event");
}

int main(int argc, char **argv) {
    if (argc != 5)
        errx(2, "usage: uring_mixed tcp|udp PORT RING WAY");
    int is_tcp = is(argv[1], "tcp"), file = open(argv[0], O_RDONLY);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[2]))};
    kind = argv[3], way = argv[4];
    if (!is(way, "late"))
        make_ring();
    fd = socket(AF_INET, is_tcp ? SOCK_STREAM : SOCK_DGRAM, 0);
    if (bind(fd, (struct sockaddr *)&address, sizeof address) ||
        (is_tcp && (listen(fd, 1) || (fd = accept(fd, NULL, NULL)) < 0)))
        err(1, "cannot serve");
    set = epoll_create1(0);
    epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN});

    while (!echo_through_libc()) {
        if (!is(kind, "polled") && !is(way, "late")) {
            io_uring_prep_read(io_uring_get_sqe(&ring), file, message, 64, 0);
            complete();
        }
    }
    if (is(way, "late"))
        make_ring(), way = "data";
    /* The next message is unread when the ring first meets the socket. */
    poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1);
    if (is(way, "registered") &&
        (is(kind, "liburing") ? io_uring_register_files(&ring, &fd, 1)
                              : syscall(SYS_io_uring_register, ring.ring_fd, IORING_REGISTER_FILES, &fd, 1)))
        errx(1, "cannot register the socket");
    for (unsigned round = 1;; round++) {
        if (is(way, "data")) {
            echo_through_ring(fd, 0);
        } else if (is(way, "registered")) {
            echo_through_ring(0, IOSQE_FIXED_FILE);
        } else if (is(way, "wait")) {
            io_uring_prep_poll_add(io_uring_get_sqe(&ring), set, POLLIN);
            complete();
            echo_through_libc();
        } else {
            change_set(round);
            echo_through_libc();
        }
    }
}
