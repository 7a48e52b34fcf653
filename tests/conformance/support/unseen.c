/* Calls that do not pass through a preloaded library's symbols. */
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "../../e2e/programs/raw_call.h"

long raw_close(long fd) { return raw_call(SYS_close, fd, 0, 0, 0); }
long raw_shutdown(long fd) { return raw_call(SYS_shutdown, fd, SHUT_WR, 0, 0); }
long raw_dup3(long fd, long target) { return raw_call(SYS_dup3, fd, target, 0, 0); }
long raw_fork(void) { return raw_call(SYS_clone, SIGCHLD, 0, 0, 0); }
long raw_epoll_create(void) { return raw_call(SYS_epoll_create1, 0, 0, 0, 0); }

/* Under RTLD_DEEPBIND these bind to libc, which is this library's own dependency. */
long bound_send(int fd, const void *data, long len, int flags) { return send(fd, data, len, flags); }
long bound_recv(int fd, void *data, long len, int flags) { return recv(fd, data, len, flags); }
