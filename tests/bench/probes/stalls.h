/* What stalls.c and its peer, senders.c, agree on. */
#include "probe.h"

/* The multicast group with this index, and its port, counting from that of `peer`. */
static inline struct sockaddr_in group(struct sockaddr_in peer, int index) {
    peer.sin_addr.s_addr = htonl(ntohl(inet_addr("239.1.0.1")) + index);
    peer.sin_port = htons(ntohs(peer.sin_port) + index);
    return peer;
}
