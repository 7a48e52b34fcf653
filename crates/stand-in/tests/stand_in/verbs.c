/* Scenarios for a host whose cards mlx5_0 and mlx5_1 share a wire. The argument names one. */
#include "check.h"

#include <arpa/inet.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

enum { SLOT = 4096, SLOTS = 8, TAG = 77, HEADERS = 54 };

/* TCP from 10.9.0.1:9 to 10.9.0.2:7, and a payload. */
static uint8_t frame[HEADERS + 2500] = {
    2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1, 8, 0,
    0x45, 0, 0, 46, 0, 0, 0x40, 0, 64, 6, 0, 0, 10, 9, 0, 1, 10, 9, 0, 2,
    0, 9, 0, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0x50, 0x10, 1, 0, 0, 0, 0, 0,
};

struct card {
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *channel;
    struct ibv_cq_ex *cq;
    struct ibv_mr *mr;
    struct ibv_qp *qp;
    struct ibv_flow *flow;
    /* Receive buffers, then one for sending. */
    uint8_t memory[SLOTS + 1][SLOT];
};

static struct card near, far;

static void control(const char *words) {
    char path[4096];
    snprintf(path, sizeof path, "%s/control", getenv("SHUNT_TEST_CARD_DIR"));
    FILE *file = fopen(path, "a");
    CHECK(file && fprintf(file, "%s\n", words) > 0 && !fclose(file));
}

static int modify(struct card *card, enum ibv_qp_state state) {
    struct ibv_qp_attr attr = {.qp_state = state, .port_num = 1};
    int port = state == IBV_QPS_INIT && card->qp->qp_type == IBV_QPT_RAW_PACKET ? IBV_QP_PORT : 0;
    return ibv_modify_qp(card->qp, &attr, IBV_QP_STATE | port);
}

/* Makes a raw-packet QP, or with `underlay` an IPoIB one, and says whether every step worked. */
static int set_up(struct card *card, int device, uint32_t underlay) {
    memset(card, 0, sizeof *card);
    if (!(card->context = open_device(device)) || !(card->pd = ibv_alloc_pd(card->context)) ||
        !(card->channel = ibv_create_comp_channel(card->context)) ||
        !(card->mr = ibv_reg_mr(card->pd, card->memory, sizeof card->memory, IBV_ACCESS_LOCAL_WRITE)))
        return 0;
    struct ibv_cq_init_attr_ex cq = {
        .cqe = 64,
        .channel = card->channel,
        .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK | IBV_WC_EX_WITH_FLOW_TAG,
    };
    if (!(card->cq = ibv_create_cq_ex(card->context, &cq))) return 0;
    struct ibv_qp_init_attr_ex qp = {
        .send_cq = ibv_cq_ex_to_cq(card->cq),
        .recv_cq = ibv_cq_ex_to_cq(card->cq),
        .cap = {.max_send_wr = SLOTS, .max_recv_wr = SLOTS, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = underlay ? IBV_QPT_UD : IBV_QPT_RAW_PACKET,
        .comp_mask = IBV_QP_INIT_ATTR_PD |
                     (underlay ? IBV_QP_INIT_ATTR_CREATE_FLAGS : IBV_QP_INIT_ATTR_MAX_TSO_HEADER),
        .pd = card->pd,
        .create_flags = underlay ? IBV_QP_CREATE_SOURCE_QPN : 0,
        .max_tso_header = HEADERS,
        .source_qpn = underlay,
    };
    if (!(card->qp = ibv_create_qp_ex(card->context, &qp)) || modify(card, IBV_QPS_INIT) ||
        modify(card, IBV_QPS_RTR) || modify(card, IBV_QPS_RTS))
        return 0;
    for (int slot = 0; slot < SLOTS; slot++) {
        struct ibv_sge buffer = {(uintptr_t)card->memory[slot], SLOT, card->mr->lkey};
        struct ibv_recv_wr wr = {.wr_id = slot, .sg_list = &buffer, .num_sge = 1}, *bad;
        CHECK(!ibv_post_recv(card->qp, &wr, &bad));
    }
    return 1;
}

static void tear_down(struct card *card) {
    CHECK(!card->flow || !ibv_destroy_flow(card->flow));
    CHECK(!card->qp || !ibv_destroy_qp(card->qp));
    CHECK(!card->cq || !ibv_destroy_cq(ibv_cq_ex_to_cq(card->cq)));
    CHECK(!card->mr || !ibv_dereg_mr(card->mr));
    CHECK(!card->channel || !ibv_destroy_comp_channel(card->channel));
    CHECK(!card->pd || !ibv_dealloc_pd(card->pd));
    CHECK(!card->context || !ibv_close_device(card->context));
}

/* Steers port 7 of `address` to the card. */
static int steer(struct card *card, enum ibv_flow_spec_type protocol, const char *address, int vlan) {
    struct {
        struct ibv_flow_attr attr;
        struct ibv_flow_spec_eth ethernet;
        struct ibv_flow_spec_ipv4 ip;
        struct ibv_flow_spec_tcp_udp ports;
        struct ibv_flow_spec_action_tag tag;
    } rule = {
        {.size = sizeof rule, .num_of_specs = 4, .port = 1},
        {IBV_FLOW_SPEC_ETH, sizeof rule.ethernet, {.vlan_tag = htons(vlan)}, {.vlan_tag = htons(vlan ? 0xfff : 0)}},
        {IBV_FLOW_SPEC_IPV4, sizeof rule.ip, {.dst_ip = inet_addr(address)}, {.dst_ip = ~0u}},
        {protocol, sizeof rule.ports, {.dst_port = htons(7)}, {.dst_port = 0xffff}},
        {IBV_FLOW_SPEC_ACTION_TAG, sizeof rule.tag, TAG},
    };
    return (card->flow = ibv_create_flow(card->qp, &rule.attr)) != NULL;
}

static void set_up_both(int vlan) {
    CHECK(set_up(&near, 0, 0) && set_up(&far, 1, 0) && steer(&far, IBV_FLOW_SPEC_TCP, "10.9.0.2", vlan));
}

static struct ibv_wc completion(struct card *card) {
    struct ibv_wc wc;
    AWAIT(ibv_poll_cq(ibv_cq_ex_to_cq(card->cq), 1, &wc));
    return wc;
}

static enum ibv_wc_status post(struct card *card, struct ibv_send_wr wr, const void *bytes, size_t len) {
    struct ibv_sge buffer = {(uintptr_t)memcpy(card->memory[SLOTS], bytes, len), len, card->mr->lkey};
    struct ibv_send_wr *bad;
    wr.sg_list = &buffer;
    wr.num_sge = 1;
    wr.send_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM;
    CHECK(!ibv_post_send(card->qp, &wr, &bad));
    return completion(card).status;
}

static enum ibv_wc_status send_frame(const void *bytes, size_t len) {
    return post(&near, (struct ibv_send_wr){.opcode = IBV_WR_SEND}, bytes, len);
}

static void expect_event(struct card *card, enum ibv_event_type type) {
    struct ibv_async_event event;
    CHECK(!ibv_get_async_event(card->context, &event) && event.event_type == type);
    ibv_ack_async_event(&event);
}

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void tso(void) {
    set_up_both(0);
    for (size_t at = HEADERS; at < sizeof frame; at++) frame[at] = at % 251;
    struct ibv_send_wr wr = {.opcode = IBV_WR_TSO, .tso = {frame, HEADERS, 1000}};
    CHECK(!post(&near, wr, frame + HEADERS, 2500));
    for (int number = 0; number < 3; number++) {
        struct ibv_wc wc = completion(&far);
        size_t len = number < 2 ? 1000 : 500;
        CHECK(wc.byte_len == HEADERS + len && wc.wc_flags & IBV_WC_IP_CSUM_OK);
        CHECK(!memcmp(far.memory[wc.wr_id] + HEADERS, frame + HEADERS + number * 1000, len));
    }
    tear_down(&near);
    tear_down(&far);
}

static void vlan(void) {
    set_up_both(5);
    uint8_t tagged[64] = {[12] = 0x81, [15] = 6};
    memcpy(tagged, frame, 12);
    memcpy(tagged + 16, frame + 12, 48);
    CHECK(!send_frame(frame, 60) && !send_frame(tagged, 64));
    tagged[15] = 5;
    CHECK(!send_frame(tagged, 64));
    CHECK(completion(&far).byte_len == 64 && !memcmp(far.memory[0], tagged, 20));
}

static void clock_page(void) {
    set_up_both(0);
    uint64_t before = now();
    CHECK(!send_frame(frame, 60));
    struct ibv_poll_cq_attr attr = {0};
    AWAIT(!ibv_start_poll(far.cq, &attr));
    uint64_t time = ibv_wc_read_completion_wallclock_ns(far.cq);
    CHECK(before <= time && time <= now() && ibv_wc_read_flow_tag(far.cq) == TAG);
}

static void pacing_and_lag(void) {
    CHECK(set_up(&near, 0, 0));
    struct ibv_qp_rate_limit_attr limit = {.rate_limit = 5000, .max_burst_sz = 3000, .typical_pkt_sz = 1000};
    uint8_t configured, active;
    CHECK(!ibv_modify_qp_rate_limit(near.qp, &limit));
    CHECK(!mlx5dv_query_qp_lag_port(near.qp, &configured, &active) && configured == 1 && active == 1);
    CHECK(!mlx5dv_modify_qp_lag_port(near.qp, 2));
    control("failed_lag_port=2");
    CHECK(!mlx5dv_query_qp_lag_port(near.qp, &configured, &active) && configured == 2 && active == 1);
    CHECK(!modify(&near, IBV_QPS_ERR) && ibv_modify_qp_rate_limit(near.qp, &limit) == EINVAL);
}

static void limits(void) {
    control("pacing=0 max_cqe=127 refuse_cq_above=127 memlock=100000");
    CHECK(set_up(&near, 0, 0));
    struct ibv_qp_rate_limit_attr limit = {.rate_limit = 5000};
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTS};
    static char big[100000];
    CHECK(ibv_modify_qp_rate_limit(near.qp, &limit) == EOPNOTSUPP);
    CHECK(mlx5dv_modify_qp_lag_port(near.qp, 1) == EOPNOTSUPP);
    CHECK(ibv_modify_qp(near.qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN) == EINVAL);
    CHECK(modify(&near, IBV_QPS_RTR) == EINVAL);
    CHECK(!ibv_create_cq(near.context, 200, NULL, NULL, 0) && errno == EINVAL);
    control("max_cqe=1000");
    CHECK(!ibv_create_cq(near.context, 200, NULL, NULL, 0) && errno == ENOMEM);
    CHECK(!ibv_reg_mr(near.pd, big, sizeof big, 0) && errno == ENOMEM);
    CHECK(!ibv_reg_mr(near.pd, (void *)4096, 1, 0) && errno == EFAULT);
    CHECK(ibv_dealloc_pd(near.pd) == EBUSY);
    control("raw_packet=0");
    CHECK(!set_up(&far, 1, 0) && errno == EPERM);
    CHECK(!setuid(65534) && !steer(&near, IBV_FLOW_SPEC_TCP, "10.9.0.2", 0) && errno == EPERM);
    CHECK(!send_frame(frame, 60));
}

static void events(void) {
    set_up_both(0);
    struct ibv_cq *cq = ibv_cq_ex_to_cq(far.cq), *woken;
    struct ibv_port_attr port;
    void *unused;
    CHECK(!ibv_req_notify_cq(cq, 0) && !send_frame(frame, 60));
    CHECK(!ibv_get_cq_event(far.channel, &woken, &unused) && woken == cq);
    ibv_ack_cq_events(cq, 1);
    /* This event is never read, and must not make destroying the CQ wait for ever. */
    CHECK(!ibv_req_notify_cq(cq, 0) && poll(&(struct pollfd){far.channel->fd, POLLIN}, 1, -1) == 1);

    control("mlx5_0:port_down");
    expect_event(&near, IBV_EVENT_PORT_ERR);
    CHECK(!ibv_query_port(near.context, 1, &port) && port.state == IBV_PORT_DOWN);
    control("mlx5_0:port_up mlx5_0:send_error=4");
    expect_event(&near, IBV_EVENT_PORT_ACTIVE);
    CHECK(send_frame(frame, 60) == IBV_WC_LOC_PROT_ERR && send_frame(frame, 60) == IBV_WC_WR_FLUSH_ERR);
    control("qp_fatal fatal");
    expect_event(&near, IBV_EVENT_QP_FATAL);
    expect_event(&near, IBV_EVENT_DEVICE_FATAL);
    CHECK(modify(&near, IBV_QPS_RESET) == EIO);
    tear_down(&near);
    tear_down(&far);
}

static void failures(void) {
    int failed = 0;
    for (int call = 1; call < 25; call++) {
        char word[32];
        snprintf(word, sizeof word, "fail_call=%d", call);
        setenv("SHUNT_TEST_CARD", word, 1);
        failed += !set_up(&near, 0, 0) || !steer(&near, IBV_FLOW_SPEC_TCP, "10.9.0.2", 0);
        tear_down(&near);
    }
    CHECK(failed >= 9 && near.flow);
    struct ibv_context *leaky = open_device(0);
    CHECK(ibv_alloc_pd(leaky) && !ibv_close_device(leaky));
}

/* A thread that sleeps on a channel holds it in the same way as this duplicate. */
static void held_channel(void) {
    struct ibv_context *context = open_device(0);
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    CHECK(channel);
    int duplicate = dup(channel->fd);
    CHECK(!ibv_destroy_comp_channel(channel) && !ibv_close_device(context));
    /* Time for the card's thread to see that the device is closed. */
    usleep(100 * 1000);
    CHECK(!close(duplicate));
}

static void fork_and_close(void) {
    set_up_both(0);
    int status;
    if (!fork()) {
        CHECK(!ibv_alloc_pd(near.context) && errno == EACCES);
        CHECK(set_up(&near, 0, 0) && !send_frame(frame, 60));
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0 && completion(&far).byte_len == 60);
    closefrom(3);
    CHECK(!send_frame(frame, 60) && completion(&far).byte_len == 60);
}

/* Sends a byte from wire1 to the kernel's socket on wire2, or to a rule that takes it. */
static void send_datagram(uint8_t byte) {
    uint8_t datagram[60] = {0};
    memcpy(datagram, frame, 38);
    memcpy(datagram + 30, (uint8_t[]){10, 0, 2, 2}, 4);
    memcpy(datagram + 26, (uint8_t[]){10, 0, 2, 9}, 4);
    datagram[17] = 29, datagram[23] = 17, datagram[39] = 9, datagram[42] = byte;
    CHECK(!send_frame(datagram, sizeof datagram));
}

static void orphaned_rule(void) {
    struct sockaddr_in address = {AF_INET, htons(7)};
    int kernel = socket(AF_INET, SOCK_DGRAM, 0), pair[2], status;
    CHECK(!bind(kernel, (void *)&address, sizeof address) && !socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_control = &rights, .msg_controllen = sizeof rights};
    int *duplicate = (int *)CMSG_DATA(&rights.header);
    if (!fork()) {
        CHECK(set_up(&far, 1, 0) && steer(&far, IBV_FLOW_SPEC_UDP, "10.0.2.2", 0));
        *duplicate = far.context->cmd_fd;
        CHECK(!sendmsg(pair[0], &message, 0));
        raise(SIGKILL);
    }
    CHECK(wait(&status) > 0 && status == SIGKILL && !recvmsg(pair[1], &message, 0) && set_up(&near, 0, 0));
    uint8_t byte;
    send_datagram(1);
    close(*duplicate);
    AWAIT((send_datagram(2), recv(kernel, &byte, 1, MSG_DONTWAIT) == 1));
    CHECK(byte == 2);
}

static void ipoib(void) {
    CHECK(set_up(&near, 0, 0x48) && set_up(&far, 1, 0x49) && steer(&far, IBV_FLOW_SPEC_TCP, "10.9.0.2", 0));
    struct ibv_ah *ah = ibv_create_ah(near.pd, &(struct ibv_ah_attr){.dlid = 2, .port_num = 1});
    uint8_t packet[50] = {8, 0};
    memcpy(packet + 4, frame + 14, 46);
    CHECK(!post(&near, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .wr.ud = {ah, 0x49, 0xb1b}}, packet, 50));
    struct ibv_wc wc = completion(&far);
    CHECK(wc.byte_len == 90 && wc.src_qp == 0x48 && wc.slid == 1 && wc.wc_flags & IBV_WC_IP_CSUM_OK);
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {
        {"tso", tso},       {"vlan", vlan},         {"clock", clock_page}, {"pacing_and_lag", pacing_and_lag},
        {"limits", limits}, {"events", events},     {"ipoib", ipoib},      {"fork_and_close", fork_and_close},
        {"failures", failures}, {"orphaned_rule", orphaned_rule}, {"held_channel", held_channel},
    };
    for (size_t index = 0; count == 2 && index < sizeof scenarios / sizeof *scenarios; index++)
        if (!strcmp(arguments[1], scenarios[index].name)) return scenarios[index].run(), 0;
    return 2;
}
