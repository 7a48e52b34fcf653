/* Echoes TCP and UDP on a port through SocketXtreme, and prints each other event. */
#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <shunt_extra.h>

static const uint64_t UDP_TAG = 1ULL << 40;
static struct vma_api_t *api;
static int ring = -1;

static int open_port(int kind, int port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    int fd = socket(AF_INET, kind, 0);
    assert(bind(fd, (struct sockaddr *)&address, sizeof address) == 0);
    assert(kind == SOCK_DGRAM || listen(fd, 8) == 0);
    assert(api->get_socket_rings_num(fd) == 1 && api->get_socket_rings_fds(fd, &ring, 1) == 1);
    return fd;
}

/* Takes a reference to the buffer, which must then outlive the freeing of its packet. */
static void echo(int udp, struct vma_completion_t *done) {
    struct vma_buff_t *buffer = done->packet.buff_lst;
    assert(done->packet.num_bufs == 1 && !buffer->next && buffer->len == done->packet.total_len);
    assert(api->socketxtreme_ref_vma_buff(buffer) == 2);
    assert(api->socketxtreme_free_vma_packets(&done->packet, 1) == 0);
    struct sockaddr *source = (struct sockaddr *)&done->src;
    ssize_t sent = done->user_data == UDP_TAG
                       ? sendto(udp, buffer->payload, buffer->len, 0, source, sizeof done->src)
                       : send(done->user_data, buffer->payload, buffer->len, 0);
    assert(sent == buffer->len);
    assert(api->socketxtreme_free_vma_buff(buffer) == 0);
}

int main(int count, char **words) {
    struct vma_completion_t list[4];
    api = vma_get_api();
    assert(count == 2 && api && api->vma_extra_supported_mask & VMA_EXTRA_API_SOCKETXTREME_POLL);
    int udp = open_port(SOCK_DGRAM, atoi(words[1])), listener = open_port(SOCK_STREAM, atoi(words[1]));
    assert(setsockopt(udp, SOL_SOCKET, SO_VMA_USER_DATA, &UDP_TAG, sizeof UDP_TAG) == 0);
    assert(api->socketxtreme_poll(udp, list, 4, 0) == -1 && errno == EBADFD);
    setlinebuf(stdout);
    puts("ready");
    for (alarm(300);;) {
        int found = api->socketxtreme_poll(ring, list, 4, 0);
        assert(found >= 0);
        if (!found) usleep(100);
        for (struct vma_completion_t *done = list; done < list + found; done++) {
            if (done->events & VMA_SOCKETXTREME_PACKET) echo(udp, done);
            if (done->events & VMA_SOCKETXTREME_NEW_CONNECTION_ACCEPTED) {
                assert(done->listen_fd == listener);
                printf("accepted %d\n", ntohs(done->src.sin_port));
            }
            if (done->events & (EPOLLRDHUP | EPOLLERR)) {
                puts(done->events & EPOLLERR ? "reset" : "ended");
                close(done->user_data);
            }
        }
    }
}
