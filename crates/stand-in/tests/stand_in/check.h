/* What the scenarios share. */
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition)                                                         \
    do {                                                                         \
        if (!(condition)) {                                                      \
            fprintf(stderr, "line %d: %s (%m)\n", __LINE__, #condition);         \
            exit(1);                                                             \
        }                                                                        \
    } while (0)

/* Waits for a condition. The test's time limit ends the wait if it never holds. */
#define AWAIT(condition) \
    while (!(condition)) usleep(200)

static struct ibv_context *open_device(int number) {
    char name[16];
    snprintf(name, sizeof name, "mlx5_%d", number);
    struct ibv_device **list = ibv_get_device_list(NULL);
    struct ibv_context *context = NULL;
    for (struct ibv_device **device = list; list && *device; device++)
        if (!strcmp(ibv_get_device_name(*device), name)) context = ibv_open_device(*device);
    ibv_free_device_list(list);
    return context;
}
