/* Makes a connection with io_uring alone, and holds it until its input ends.
 *
 *     uring_dialer ADDRESS PORT plain|direct
 *
 * A direct socket has no descriptor, only a place among the ring's registered files.
 */
#include <arpa/inet.h>
#include <err.h>
#include <liburing.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct io_uring ring;

static int complete(void) {
    struct io_uring_cqe *completion;
    if (io_uring_submit(&ring) != 1 || io_uring_wait_cqe(&ring, &completion) || completion->res < 0)
        errx(1, "a request failed");
    int result = completion->res;
    io_uring_cqe_seen(&ring, completion);
    return result;
}

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: uring_dialer ADDRESS PORT plain|direct");
    struct sockaddr_in to = {AF_INET, htons(atoi(argv[2])), {inet_addr(argv[1])}, {0}};
    int is_direct = !strcmp(argv[3], "direct");
    if (io_uring_queue_init(4, &ring, 0) || io_uring_register_files_sparse(&ring, 1))
        errx(1, "cannot make a ring");

    struct io_uring_sqe *entry = io_uring_get_sqe(&ring);
    if (is_direct)
        io_uring_prep_socket_direct(entry, AF_INET, SOCK_STREAM, 0, 0, 0);
    else
        io_uring_prep_socket(entry, AF_INET, SOCK_STREAM, 0, 0);
    int file = complete();
    io_uring_prep_connect(entry = io_uring_get_sqe(&ring), file, (struct sockaddr *)&to, sizeof to);
    entry->flags = is_direct ? IOSQE_FIXED_FILE : 0;
    complete();
    return getchar() != EOF;
}
