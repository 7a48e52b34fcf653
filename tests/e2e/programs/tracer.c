/* A preloaded library that counts sends, and looks libc's function up only when it first needs it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/socket.h>

int traced_sends;

ssize_t send(int fd, const void *data, size_t len, int flags) {
    static ssize_t (*next)(int, const void *, size_t, int);
    if (!next)
        next = dlsym(RTLD_NEXT, "send");
    traced_sends++;
    return next(fd, data, len, flags);
}
