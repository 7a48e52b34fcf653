/* The clients of a DNS-style server: each query comes from a new source port.
 *
 *   newcomers ADDRESS PORT COUNT
 */
#include "probe.h"

enum { FIRST_PORT = 10000, PORTS = 50000, AT_ONCE = 32 };

int main(int argc, char **argv) {
    if (argc != 4)
        errx(2, "usage: newcomers ADDRESS PORT COUNT");
    struct sockaddr_in server = endpoint(argv[1], argv[2]);
    struct timeval patience = {.tv_sec = 1};
    char message[MESSAGE] = {0};
    long answered = 0;
    for (long asked = 0, count = atol(argv[3]); asked < count; asked += AT_ONCE) {
        int clients[AT_ONCE];
        for (int each = 0; each < AT_ONCE; each++) {
            int fd = clients[each] = open_socket(SOCK_DGRAM);
            struct sockaddr_in own = {AF_INET, htons(FIRST_PORT + (asked + each) % PORTS), {0}, {0}};
            check(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience), "timeout");
            check(bind(fd, (struct sockaddr *)&own, sizeof own), "bind");
            check(connect(fd, (struct sockaddr *)&server, sizeof server), "connect");
        }
        for (int each = 0; each < AT_ONCE; each++)
            send_message(clients[each], message);
        for (int each = 0; each < AT_ONCE; each++) {
            answered += recv(clients[each], message, MESSAGE, 0) == MESSAGE;
            close(clients[each]);
        }
    }
    report("answered", answered);
}
