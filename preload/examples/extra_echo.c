/* A UDP echo server on the extra API. It sleeps on the ring descriptor, answers "ping" from the
 * receive callback, and echoes everything else from lent memory. "quit" ends it.
 *
 *     cc -I preload/include -o extra_echo preload/examples/extra_echo.c
 *     shunt run -- ./extra_echo 7000
 */
#include <err.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "shunt_extra.h"

enum { LOG_LEVEL_INFO = 3 };

static int holds(struct iovec data, const char *word) {
    return data.iov_len == strlen(word) && memcmp(data.iov_base, word, data.iov_len) == 0;
}

static vma_recv_callback_retval_t answer_pings(int fd, size_t count, struct iovec data[],
                                               struct vma_info_t *info, void *context) {
    (void)context;
    if (count != 1 || !holds(data[0], "ping"))
        return VMA_PACKET_RECV;
    sendto(fd, "pong", 4, 0, (struct sockaddr *)info->src, sizeof *info->src);
    return VMA_PACKET_DROP;
}

static void sleep_on(struct vma_api_t *api, int ring_fd) {
    struct vma_modify_ring_attr arm = {.comp_bit_mask = VMA_MODIFY_RING_CQ_ARM, .ring_fd = ring_fd};
    int busy = api->vma_modify_ring(&arm);
    if (busy < 0)
        err(1, "vma_modify_ring");
    if (!busy)
        poll(&(struct pollfd){.fd = ring_fd, .events = POLLIN}, 1, -1);
}

int main(int argc, char **argv) {
    if (argc != 2)
        errx(2, "usage: extra_echo PORT");
    struct vma_api_t *api = vma_get_api();
    if (!api)
        errx(1, "no extra API: run this under `shunt run`");

    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(atoi(argv[1]))};
    int fd = socket(AF_INET, SOCK_DGRAM, 0), ring_fd;
    if (bind(fd, (struct sockaddr *)&address, sizeof address) < 0)
        err(1, "bind");
    if (api->register_recv_callback(fd, answer_pings, NULL) < 0)
        err(1, "register_recv_callback");
    if (api->get_socket_rings_fds(fd, &ring_fd, 1) != 1)
        errx(1, "the socket has no ring descriptor");

    for (int done = 0; !done;) {
        char room[sizeof(struct vma_packets_t) + sizeof(struct vma_packet_t) + sizeof(struct iovec)];
        struct sockaddr *from = (struct sockaddr *)&address;
        socklen_t from_len = sizeof address;
        int flags = MSG_DONTWAIT | MSG_VMA_ZCOPY_FORCE;
        if (api->recvfrom_zcopy(fd, room, sizeof room, &flags, from, &from_len) < 0) {
            if (errno != EAGAIN)
                err(1, "recvfrom_zcopy");
            sleep_on(api, ring_fd);
            continue;
        }
        struct vma_packet_t *packet = ((struct vma_packets_t *)room)->pkts;
        struct iovec data = packet->iov[0];
        done = holds(data, "quit");
        sendto(fd, data.iov_base, data.iov_len, 0, from, from_len);
        api->free_packets(fd, packet, 1);
    }
    return api->dump_fd_stats(fd, LOG_LEVEL_INFO);
}
