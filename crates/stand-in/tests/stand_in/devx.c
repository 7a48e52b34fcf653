/* Makes a CQ and a QP with firmware commands, each first with one field wrong at a time. */
#include "check.h"

enum { LEN = 272, CQ = 0x80, QP = 0xc0, PATH = QP + 0xc0 };

/* Bit offset, width and value. A list ends with width 0. */
struct field {
    int offset, width;
    uint32_t value;
};

static struct ibv_context *context;
static struct mlx5dv_devx_obj *made;
static uint8_t reply[16];
/* The CQ, the two work queues, the doorbell records, and data. */
static uint8_t memory[4][4096] __attribute__((aligned(4096)));

static void set(uint8_t *command, struct field field) {
    for (int bit = 0; bit < field.width; bit++) {
        int at = field.offset + field.width - 1 - bit, mask = 0x80 >> at % 8;
        command[at / 8] = field.value >> bit & 1 ? command[at / 8] | mask : command[at / 8] & ~mask;
    }
}

/* Creates an object, or modifies `target`, and returns the firmware's status. */
static int run(struct mlx5dv_devx_obj *target, const struct field *fields, struct field change) {
    uint8_t command[LEN] = {0};
    for (; fields->width; fields++) set(command, *fields);
    set(command, change);
    int failed = target ? mlx5dv_devx_obj_modify(target, command, LEN, reply, sizeof reply)
                        : !(made = mlx5dv_devx_obj_create(context, command, LEN, reply, sizeof reply));
    CHECK(failed ? errno == EREMOTEIO && reply[0] : !reply[0]);
    return reply[0];
}

/* Each mistake is refused; then the command succeeds. Returns the number in its reply. */
static uint32_t try(struct mlx5dv_devx_obj *target, const struct field *fields, const struct field *mistakes) {
    for (; mistakes->width; mistakes++)
        if (!run(target, fields, *mistakes)) {
            fprintf(stderr, "command %#x took a wrong field at %#x\n", fields->value, mistakes->offset);
            exit(1);
        }
    CHECK(!run(target, fields, *mistakes));
    return reply[9] << 16 | reply[10] << 8 | reply[11];
}

#define FIELDS(...) ((const struct field[]){__VA_ARGS__, {0}})

int main(void) {
    struct ibv_port_attr port;
    struct mlx5dv_pd numbers = {0};
    uint32_t eqn;
    CHECK((context = open_device(0)) && !ibv_query_port(context, 1, &port));
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *mr = ibv_reg_mr(pd, memory[3], 4096, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    struct mlx5dv_devx_umem *umem[3];
    for (int index = 0; index < 3; index++)
        CHECK((umem[index] = mlx5dv_devx_umem_reg(context, memory[index], 4096, IBV_ACCESS_LOCAL_WRITE)));
    struct mlx5dv_devx_uar *uar = mlx5dv_devx_alloc_uar(context, MLX5DV_UAR_ALLOC_TYPE_BF);
    CHECK(mr && uar && !mlx5dv_devx_query_eqn(context, 0, &eqn));
    CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.pd = {pd, &numbers}}, MLX5DV_OBJ_PD));

    memset(memory[0], 0xf0, 4096);
    uint32_t cqn = try(NULL,
        FIELDS({0, 16, 0x400}, {CQ + 0x20, 32, umem[2]->umem_id}, {CQ + 0x63, 5, 6},
               {CQ + 0x68, 24, uar->page_id}, {CQ + 0xa0, 32, eqn}, {0x2c0, 32, umem[0]->umem_id}),
        FIELDS({0, 16, 0x4ff}, {CQ + 0x08, 3, 2}, {CQ + 0x20, 32, 0}, {CQ + 0x63, 5, 7}, {CQ + 0x68, 24, 0},
               {CQ + 0xa0, 32, eqn + 1}, {CQ + 0x1e0, 32, 4096}, {CQ + 0x1e0, 32, 2},
               {0x2c0, 32, umem[1]->umem_id}));
    struct mlx5dv_devx_obj *cq = made;
    uint32_t qpn = try(NULL,
        FIELDS({0, 16, 0x500}, {QP + 0x13, 2, 3}, {QP + 0x28, 24, numbers.pdn}, {QP + 0x49, 4, 4},
               {QP + 0x51, 4, 4}, {QP + 0x68, 24, uar->page_id}, {QP + 0x3e8, 24, cqn}, {QP + 0x4e8, 24, cqn},
               {QP + 0x520, 32, 64}, {QP + 0x720, 32, umem[2]->umem_id}, {0x840, 32, umem[1]->umem_id}),
        FIELDS({QP + 0x08, 8, 2}, {QP + 0x13, 2, 0}, {QP + 0x28, 24, pd->handle}, {QP + 0x51, 4, 6},
               {QP + 0x68, 24, 0}, {QP + 0x3e8, 24, 0}, {QP + 0x565, 3, 1}, {0x840, 32, 0}));
    struct mlx5dv_devx_obj *qp = made;

    try(qp, FIELDS({0, 16, 0x502}, {0x48, 24, qpn}, {QP + 0x13, 2, 3}, {QP + 0x491, 1, 1}, {PATH + 0x128, 8, 1}),
        FIELDS({0, 16, 0x504}, {0x48, 24, qpn + 1}, {PATH + 0x128, 8, 0}));
    /* The QP reaches itself by LID, or by its IPv4 GID and its MAC address. */
    try(qp,
        FIELDS({0, 16, 0x503}, {0x48, 24, qpn}, {QP + 0x40, 3, 3}, {QP + 0x43, 5, 30}, {QP + 0xa8, 24, qpn},
               {PATH + 0x30, 16, port.lid}, {PATH + 0x48, 8, 3}, {PATH + 0xd0, 16, 0xffff},
               {PATH + 0xe0, 32, 0x0a000101}, {PATH + 0x110, 16, 0xc000}, {PATH + 0x128, 8, 1},
               {PATH + 0x130, 8, 2}, {PATH + 0x158, 8, 1}),
        port.lid ? FIELDS({PATH + 0x30, 16, 0}, {QP + 0x40, 3, 0}, {QP + 0x43, 5, 31})
                 : FIELDS({PATH + 0x48, 8, 7}, {PATH + 0x110, 16, 4791}));
    try(qp, FIELDS({0, 16, 0x504}, {0x48, 24, qpn}, {PATH + 0x40, 5, 14}), FIELDS({0, 16, 0x502}));

    uintptr_t target = (uintptr_t)memory[3];
    uint32_t *wqe = (uint32_t *)(memory[1] + 16 * 16);
    uint32_t words[] = {0x08, qpn << 8 | 3, 0x08, 0, target >> 32, target, mr->rkey, 0, 0x80000004, 0x70696e67};
    for (size_t index = 0; index < sizeof words / 4; index++) wqe[index] = htobe32(words[index]);
    __atomic_store_n((uint32_t *)(memory[2] + 68), htobe32(1), __ATOMIC_RELEASE);
    __atomic_store_n((uint64_t *)uar->reg_addr, *(uint64_t *)wqe, __ATOMIC_RELEASE);
    AWAIT(__atomic_load_n(&memory[0][63], __ATOMIC_ACQUIRE) != 0xf0);
    CHECK(memory[0][63] == 0 && !strcmp((char *)memory[3], "ping"));

    CHECK(mlx5dv_devx_obj_destroy(cq) == EBUSY && mlx5dv_devx_umem_dereg(umem[1]) == EBUSY);
    CHECK(!mlx5dv_devx_obj_destroy(qp) && !mlx5dv_devx_obj_destroy(cq));
    for (int index = 0; index < 3; index++) CHECK(!mlx5dv_devx_umem_dereg(umem[index]));
    mlx5dv_devx_free_uar(uar);
    CHECK(!ibv_dereg_mr(mr) && !ibv_dealloc_pd(pd) && !ibv_close_device(context));
}
