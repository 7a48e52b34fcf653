/* Shunt's extra API, which has libvma's names and binary interface.
 *
 * Nothing needs linking. Without libshunt.so, vma_get_api() returns NULL.
 * Unless noted, a function returns 0, or -1 with errno set.
 */
#ifndef SHUNT_EXTRA_H
#define SHUNT_EXTRA_H

#include <netinet/in.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <time.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SO_VMA_GET_API 2800
#define SO_VMA_USER_DATA 2801 /* 8 bytes that a socket's completions carry in place of its fd */
#define SO_VMA_RING_ALLOC_LOGIC 2810 /* a vma_ring_alloc_logic_attr: whose ring a socket uses */

#define MSG_VMA_ZCOPY 0x00040000       /* out: the buffer holds a vma_packets_t */
#define MSG_VMA_ZCOPY_FORCE 0x01000000 /* in: fail rather than put data in the buffer */
#define VMA_SND_FLAGS_DUMMY 0x400      /* send flag: warm the send path, and send nothing */

/* The bits of vma_extra_supported_mask that Shunt sets. */
#define VMA_EXTRA_API_REGISTER_RECV_CALLBACK (1 << 0)
#define VMA_EXTRA_API_RECVFROM_ZCOPY (1 << 1)
#define VMA_EXTRA_API_FREE_PACKETS (1 << 2)
#define VMA_EXTRA_API_ADD_CONF_RULE (1 << 3)
#define VMA_EXTRA_API_THREAD_OFFLOAD (1 << 4)
#define VMA_EXTRA_API_DUMP_FD_STATS (1 << 5)
/* These four need VMA_SOCKETXTREME=1. */
#define VMA_EXTRA_API_SOCKETXTREME_POLL (1 << 6)
#define VMA_EXTRA_API_SOCKETXTREME_FREE_VMA_PACKETS (1 << 7)
#define VMA_EXTRA_API_SOCKETXTREME_REF_VMA_BUFF (1 << 8)
#define VMA_EXTRA_API_SOCKETXTREME_FREE_VMA_BUFF (1 << 9)

#define VMA_EXTRA_API_GET_SOCKET_RINGS_NUM (1 << 10)
#define VMA_EXTRA_API_GET_SOCKET_RINGS_FDS (1 << 11)
#define VMA_EXTRA_API_MODIFY_RING (1 << 20)

/* A lent message. It stays valid until free_packets(), or until its socket closes. */
struct __attribute__((packed)) vma_packet_t {
    void *packet_id;
    size_t sz_iov;
    struct iovec iov[];
};

struct __attribute__((packed)) vma_packets_t {
    size_t n_packet_num; /* always 1 */
    struct vma_packet_t pkts[];
};

/* Valid until the callback returns. On an AF_INET6 socket both addresses are sockaddr_in6. */
struct __attribute__((packed)) vma_info_t {
    size_t struct_sz;
    void *packet_id;
    struct sockaddr_in *src;
    struct sockaddr_in *dst;
    size_t payload_sz;
    uint32_t socket_ready_queue_pkt_count;
    uint32_t socket_ready_queue_byte_count;
    struct timespec hw_timestamp; /* always 0 */
    struct timespec sw_timestamp;
};

typedef enum {
    VMA_PACKET_DROP, /* discard the message */
    VMA_PACKET_RECV, /* let the program read it */
    VMA_PACKET_HOLD  /* lend it; the program passes packet_id to free_packets() later */
} vma_recv_callback_retval_t;

typedef vma_recv_callback_retval_t (*vma_recv_callback_t)(int fd, size_t sz_iov, struct iovec iov[],
                                                          struct vma_info_t *info, void *context);

/* The low bits of a completion's events are epoll's. */
#define VMA_SOCKETXTREME_PACKET (1ULL << 32)
#define VMA_SOCKETXTREME_NEW_CONNECTION_ACCEPTED (1ULL << 33)

struct vma_buff_t {
    struct vma_buff_t *next; /* always NULL */
    void *payload;
    uint16_t len;
};

struct vma_packet_desc_t {
    size_t num_bufs; /* always 1 */
    uint16_t total_len;
    struct vma_buff_t *buff_lst;
    struct timespec hw_timestamp; /* always 0 */
};

struct vma_completion_t {
    struct vma_packet_desc_t packet;
    uint64_t events;
    uint64_t user_data;     /* the socket, or its SO_VMA_USER_DATA */
    struct sockaddr_in src; /* of a datagram or a new connection */
    int listen_fd;          /* of a new connection */
};

typedef enum {
    RING_LOGIC_PER_INTERFACE = 0,
    RING_LOGIC_PER_IP = 1, /* as PER_INTERFACE */
    RING_LOGIC_PER_SOCKET = 10,
    RING_LOGIC_PER_USER_ID = 11,
    RING_LOGIC_PER_THREAD = 20,
    RING_LOGIC_PER_CORE = 30, /* both as PER_THREAD */
    RING_LOGIC_PER_CORE_ATTACH_THREADS = 31
} ring_logic_t;

#define VMA_RING_ALLOC_MASK_RING_USER_ID (1 << 1)
#define VMA_RING_ALLOC_MASK_RING_INGRESS (1 << 2)
#define VMA_RING_ALLOC_MASK_RING_ENGRESS (1 << 3)

/* One ring serves both directions, so naming either is enough. */
struct vma_ring_alloc_logic_attr {
    uint32_t comp_mask; /* which of the last three fields count */
    ring_logic_t ring_alloc_logic;
    uint32_t ring_profile_key; /* 0 */
    uint32_t user_id;
    uint32_t ingress : 1;
    uint32_t engress : 1;
    uint32_t reserved : 30;
};

#define VMA_MODIFY_RING_CQ_ARM (1 << 1)

struct vma_modify_ring_attr {
    uint32_t comp_bit_mask; /* VMA_MODIFY_RING_CQ_ARM */
    int ring_fd;
    uint32_t unused[2];
};

/* The `absent` entries stand for libvma's other functions, and fail with EOPNOTSUPP. */
struct __attribute__((packed)) vma_api_t {
    /* Has `callback` judge each message of a TCP or UDP socket. NULL removes it. */
    int (*register_recv_callback)(int fd, vma_recv_callback_t callback, void *context);
    /* As recvfrom(), but `buffer` gets a vma_packets_t if MSG_VMA_ZCOPY is set in *flags. */
    int (*recvfrom_zcopy)(int fd, void *buffer, size_t len, int *flags, struct sockaddr *from,
                          socklen_t *from_len);
    /* Ends loans. For TCP each record is followed by its sz_iov vectors; for UDP none is. */
    int (*free_packets)(int fd, struct vma_packet_t *packets, size_t count);
    /* Puts a line in the grammar of the rules file before all other rules. */
    int (*add_conf_rule)(const char *line);
    /* Chooses whether the sockets that a thread makes from now on are accelerated. */
    int (*thread_offload)(int offload, pthread_t thread);
    /* Stores up to `room` completions without waiting, and returns how many. */
    int (*socketxtreme_poll)(int ring_fd, struct vma_completion_t *completions, unsigned room, int flags);
    /* Returns 1, or 0 for a descriptor that will never be accelerated. */
    int (*get_socket_rings_num)(int fd);
    /* Stores the descriptor to sleep on, and returns how many it stored. */
    int (*get_socket_rings_fds)(int fd, int *ring_fds, int capacity);
    int (*absent_2)(void);
    /* Drops one reference to each packet's buffer. */
    int (*socketxtreme_free_vma_packets)(struct vma_packet_desc_t *packets, int count);
    /* Add and drop a reference, and return how many are left. */
    int (*socketxtreme_ref_vma_buff)(struct vma_buff_t *buffer);
    int (*socketxtreme_free_vma_buff)(struct vma_buff_t *buffer);
    /* Logs the counters of a socket, or with 0 of every socket. */
    int (*dump_fd_stats)(int fd, int log_level);
    int (*absent_3[5])(void);
    /* Arms a ring descriptor. Returns 1 if there may be something to read first. */
    int (*vma_modify_ring)(struct vma_modify_ring_attr *attributes);
    uint64_t vma_extra_supported_mask;
    int (*absent_4)(void);
};

static inline struct vma_api_t *vma_get_api(void) {
    struct vma_api_t *api = NULL;
    socklen_t len = sizeof api;
    return getsockopt(-1, SOL_SOCKET, SO_VMA_GET_API, &api, &len) == 0 ? api : NULL;
}

#ifdef __cplusplus
}
#endif

#endif
