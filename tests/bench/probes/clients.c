/* Keeps an exchange going on each of many connections, from one epoll set, until it is killed.
 *
 *   clients ADDRESS PORT CONNECTIONS
 *
 * It answers each line of its input with that line and the number of exchanges so far.
 */
#include "probe.h"

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: clients ADDRESS PORT CONNECTIONS");
    char message[MESSAGE] = {0}, name[64];
    int set = check(epoll_create1(0), "epoll_create1");
    watch(set, STDIN_FILENO);
    for (int left = atoi(argv[3]); left--;) {
        int fd = dial(SOCK_STREAM, endpoint(argv[1], argv[2]));
        watch(set, fd);
        send_message(fd, message);
    }
    for (long count = 0;;) {
        struct epoll_event events[64];
        int left = epoll_wait(set, events, 64, -1);
        /* Being stopped and continued interrupts the wait. */
        for (left = left < 0 && errno == EINTR ? 0 : check(left, "epoll_wait"); left--;) {
            int fd = events[left].data.fd;
            if (fd == STDIN_FILENO) {
                if (scanf("%63s", name) != 1)
                    return 0;
                report(name, count);
            } else if (receive_message(fd, message, 0)) {
                send_message(fd, message);
                count++;
            } else {
                errx(1, "the server has gone");
            }
        }
    }
}
