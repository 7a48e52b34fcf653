/* Ping-pong on a bare transport, with frames as long as a UDP datagram of 64 bytes makes them.
 *
 *   floor answer|ask packet|xdp|memory PLACE SECONDS
 *
 * PLACE is an interface, or for `memory` a file. Both ends spin, and neither has any protocol.
 */
#include "probe.h"

#include <fcntl.h>
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/if_xdp.h>
#include <net/if.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { FRAME = ETH_HLEN + 20 + 8 + MESSAGE, SLOT = 2048, SLOTS = 256, MOST = 8 * 1000 * 1000 };

#define LOAD(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define STORE(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)

struct transport {
    void (*open)(const char *place, bool asks);
    void (*send)(void);
    bool (*receive)(void);
};

/* A broadcast, with the EtherType that IEEE 802 keeps for experiments. */
static unsigned char frame[FRAME] = {255, 255, 255, 255, 255, 255, 2, [12] = 0x88, 0xb5};
static unsigned char taken[FRAME];
static int fd;
static uint32_t sent, received;

static void *map(size_t len, int file, off_t offset) {
    int flags = file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, flags | MAP_POPULATE, file, offset);
    if (memory == MAP_FAILED)
        err(1, "mmap");
    return memory;
}

static struct lane {
    _Alignas(128) unsigned char frame[FRAME];
    uint32_t count;
} *outgoing, *incoming;

static void open_memory(const char *path, bool asks) {
    fd = check(open(path, O_RDWR | O_CREAT, 0600), path);
    check(ftruncate(fd, 2 * sizeof(struct lane)), path);
    struct lane *lanes = map(2 * sizeof(struct lane), fd, 0);
    outgoing = lanes + asks, incoming = lanes + !asks;
}

static void send_memory(void) {
    memcpy(outgoing->frame, frame, FRAME);
    STORE(&outgoing->count, ++sent);
}

static bool receive_memory(void) {
    if (LOAD(&incoming->count) == received)
        return false;
    memcpy(taken, incoming->frame, FRAME);
    return ++received;
}

static char *slots;

static void open_packet(const char *interface, bool asks) {
    (void)asks;
    fd = check(socket(AF_PACKET, SOCK_RAW, 0), "AF_PACKET");
    set_option(fd, SOL_PACKET, PACKET_VERSION, TPACKET_V2);
    set_option(fd, SOL_PACKET, PACKET_QDISC_BYPASS, 1);
    struct tpacket_req ring = {SLOT * SLOTS, 1, SLOT, SLOTS};
    check(setsockopt(fd, SOL_PACKET, PACKET_RX_RING, &ring, sizeof ring), "PACKET_RX_RING");
    slots = map(SLOT * SLOTS, fd, 0);
    struct sockaddr_ll at = {.sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_802_EX1),
                             .sll_ifindex = if_nametoindex(interface)};
    check(bind(fd, (struct sockaddr *)&at, sizeof at), interface);
}

static void send_packet(void) { check(send(fd, frame, FRAME, 0), "send"); }

static bool receive_packet(void) {
    struct tpacket2_hdr *slot = (void *)(slots + received % SLOTS * SLOT);
    if (!(LOAD(&slot->tp_status) & TP_STATUS_USER))
        return false;
    memcpy(taken, (char *)slot + slot->tp_mac, FRAME);
    STORE(&slot->tp_status, TP_STATUS_KERNEL);
    return ++received;
}

static struct ring {
    uint32_t *producer, *consumer;
    union {
        uint64_t *addresses;
        struct xdp_desc *descriptors;
    };
} fill, completion, rx, tx;

static struct ring map_ring(struct xdp_ring_offset at, size_t entry, off_t page) {
    char *memory = map(at.desc + SLOTS * entry, fd, page);
    return (struct ring){(void *)(memory + at.producer), (void *)(memory + at.consumer),
                         {(void *)(memory + at.desc)}};
}

static int bpf(int command, union bpf_attr attributes) {
    return check(syscall(SYS_bpf, command, &attributes, sizeof attributes), "bpf");
}

/* The program lasts as long as this process, and sends every frame to the socket. */
static void redirect_to_socket(int interface) {
    int key = 0, sockets = bpf(BPF_MAP_CREATE, (union bpf_attr){
        .map_type = BPF_MAP_TYPE_XSKMAP, .key_size = 4, .value_size = 4, .max_entries = 1});
    bpf(BPF_MAP_UPDATE_ELEM,
        (union bpf_attr){.map_fd = sockets, .key = (uintptr_t)&key, .value = (uintptr_t)&fd});
    struct bpf_insn code[] = {
        {BPF_LD | BPF_DW | BPF_IMM, BPF_REG_1, BPF_PSEUDO_MAP_FD, 0, sockets},
        {0},
        {BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_2, 0, 0, key},
        {BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_3, 0, 0, XDP_PASS},
        {BPF_JMP | BPF_CALL, 0, 0, 0, BPF_FUNC_redirect_map},
        {BPF_JMP | BPF_EXIT, 0, 0, 0, 0},
    };
    int program = bpf(BPF_PROG_LOAD, (union bpf_attr){
        .prog_type = BPF_PROG_TYPE_XDP, .insn_cnt = sizeof code / sizeof *code,
        .insns = (uintptr_t)code, .license = (uintptr_t) ""});
    bpf(BPF_LINK_CREATE, (union bpf_attr){
        .link_create = {.prog_fd = program, .target_ifindex = interface, .attach_type = BPF_XDP}});
}

/* The UMEM has a chunk for each receive slot, and one more for the frame to send. */
static void open_xdp(const char *interface, bool asks) {
    (void)asks;
    fd = check(socket(AF_XDP, SOCK_RAW, 0), "AF_XDP");
    slots = map(2 * SLOTS * SLOT, -1, 0);
    struct xdp_umem_reg memory = {.addr = (uintptr_t)slots, .len = 2 * SLOTS * SLOT,
                                  .chunk_size = SLOT};
    check(setsockopt(fd, SOL_XDP, XDP_UMEM_REG, &memory, sizeof memory), "XDP_UMEM_REG");
    int rings[] = {XDP_UMEM_FILL_RING, XDP_UMEM_COMPLETION_RING, XDP_RX_RING, XDP_TX_RING};
    for (int i = 0; i < 4; i++)
        set_option(fd, SOL_XDP, rings[i], SLOTS);
    struct xdp_mmap_offsets at;
    check(getsockopt(fd, SOL_XDP, XDP_MMAP_OFFSETS, &at, &(socklen_t){sizeof at}), "offsets");
    fill = map_ring(at.fr, sizeof(uint64_t), XDP_UMEM_PGOFF_FILL_RING);
    completion = map_ring(at.cr, sizeof(uint64_t), XDP_UMEM_PGOFF_COMPLETION_RING);
    rx = map_ring(at.rx, sizeof(struct xdp_desc), XDP_PGOFF_RX_RING);
    tx = map_ring(at.tx, sizeof(struct xdp_desc), XDP_PGOFF_TX_RING);
    for (int i = 0; i < SLOTS; i++)
        fill.addresses[i] = i * SLOT;
    STORE(fill.producer, SLOTS);
    struct sockaddr_xdp queue = {.sxdp_family = AF_XDP, .sxdp_ifindex = if_nametoindex(interface)};
    check(bind(fd, (struct sockaddr *)&queue, sizeof queue), interface);
    redirect_to_socket(queue.sxdp_ifindex);
}

static void send_xdp(void) {
    memcpy(slots + SLOTS * SLOT, frame, FRAME);
    tx.descriptors[sent % SLOTS] = (struct xdp_desc){.addr = SLOTS * SLOT, .len = FRAME};
    STORE(tx.producer, ++sent);
    check(send(fd, NULL, 0, MSG_DONTWAIT), "send");
    STORE(completion.consumer, LOAD(completion.producer));
}

static bool receive_xdp(void) {
    if (LOAD(rx.producer) == received)
        return false;
    uint64_t address = rx.descriptors[received % SLOTS].addr;
    memcpy(taken, slots + address, FRAME);
    fill.addresses[received % SLOTS] = address / SLOT * SLOT;
    STORE(rx.consumer, ++received);
    STORE(fill.producer, SLOTS + received);
    return !memcmp(taken, frame, ETH_HLEN);
}

static void ask(struct transport transport, int64_t duration) {
    static int64_t samples[MOST];
    int count = 0;
    memset(samples, 1, sizeof samples);
    for (int64_t start = now(), end = start + duration; count < MOST && start < end; count++) {
        transport.send();
        for (unsigned spins = 1; !transport.receive(); spins++)
            if (spins % (1 << 20) == 0 && now() - start > 10L * SECOND)
                errx(1, "no answer");
        samples[count] = now() - start;
        start += samples[count];
    }
    double ranks[] = {25, 50, 75, 90, 99, 99.9, 99.99};
    qsort(samples, count, sizeof *samples, ascending);
    for (size_t i = 0; i < sizeof ranks / sizeof *ranks; i++)
        printf("%g %.3f\n", ranks[i],
               samples[(int)(ranks[i] / 100 * (count - 1))] / 2.0 / MICROSECOND);
}

int main(int argc, char **argv) {
    if (argc != 5)
        errx(2, "usage: floor answer|ask packet|xdp|memory PLACE SECONDS");
    struct transport transport = {open_memory, send_memory, receive_memory};
    if (is(argv[2], "packet"))
        transport = (struct transport){open_packet, send_packet, receive_packet};
    if (is(argv[2], "xdp"))
        transport = (struct transport){open_xdp, send_xdp, receive_xdp};
    transport.open(argv[3], is(argv[1], "ask"));
    if (is(argv[1], "ask"))
        return ask(transport, atol(argv[4]) * SECOND / 2), 0;
    report("ready", 1);
    for (;;)
        if (transport.receive())
            transport.send();
}
