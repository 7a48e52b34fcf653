/* An echo server that accepts through libc and moves its data through io_uring: uring_echo PORT */
#include <err.h>
#include <liburing.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static struct io_uring ring;

/* Submits the prepared operation and returns its result. */
static int complete(const char *what) {
    struct io_uring_cqe *completion;
    if (io_uring_submit(&ring) != 1 || io_uring_wait_cqe(&ring, &completion))
        errx(1, "cannot run %s", what);
    int result = completion->res;
    io_uring_cqe_seen(&ring, completion);
    if (result < 0)
        errx(1, "%s: %s", what, strerror(-result));
    return result;
}

static void echo(int fd) {
    for (char buffer[4096];;) {
        io_uring_prep_recv(io_uring_get_sqe(&ring), fd, buffer, sizeof buffer, 0);
        int len = complete("recv");
        if (len == 0)
            return;
        for (int sent = 0; sent < len; sent += complete("send"))
            io_uring_prep_send(io_uring_get_sqe(&ring), fd, buffer + sent, len - sent, 0);
    }
}

int main(int argc, char **argv) {
    if (argc != 2)
        errx(2, "usage: uring_echo PORT");
    int error = io_uring_queue_init(4, &ring, 0);
    if (error)
        errx(1, "io_uring: %s", strerror(-error));

    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 8))
        err(1, "listen");
    for (int fd; (fd = accept(listener, NULL, NULL)) >= 0; close(fd))
        echo(fd);
    err(1, "accept");
}
