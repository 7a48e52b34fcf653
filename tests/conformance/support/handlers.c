/* Socket calls that meet real signal handlers. */
#include <errno.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>

static sigjmp_buf escape;
static int handler_socket;
static volatile sig_atomic_t handler_sends, handler_failures;

static void set_alarm(void (*handler)(int), long first_us, long interval_us) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART};
    struct itimerval timer = {{0, interval_us}, {0, first_us}};
    sigaction(SIGALRM, &action, 0);
    setitimer(ITIMER_REAL, &timer, 0);
}

static void jump_out(int signal) { siglongjmp(escape, signal); }

/* The classic timeout. Returns 1 if the handler jumped out of recv, and 0 if recv returned. */
int recv_until_jump(int fd, long delay_us) {
    char byte;
    if (sigsetjmp(escape, 1)) return 1;
    set_alarm(jump_out, delay_us, 0);
    recv(fd, &byte, 1, 0);
    set_alarm(SIG_IGN, 0, 0);
    return 0;
}

static void send_mark(int signal) {
    int saved = errno;
    (void)signal;
    if (send(handler_socket, "h", 1, MSG_DONTWAIT) == 1) handler_sends++;
    else handler_failures++;
    errno = saved;
}

/* Blocks in recv while a handler sends one byte on the same socket. Returns the byte received. */
int recv_while_handler_sends(int fd) {
    char byte;
    handler_socket = fd;
    set_alarm(send_mark, 20000, 0);
    return recv(fd, &byte, 1, 0) == 1 ? byte : -errno;
}

/* Makes socket calls until handlers have interrupted them `count` times to send on the same
 * socket. Returns how many bytes the handlers sent, or -1 if any call failed. */
int call_while_handlers_send(int fd, int count) {
    char byte;
    int failed = 0;
    handler_socket = fd;
    set_alarm(send_mark, 300, 300);
    while (!failed && handler_sends + handler_failures < count)
        failed = recv(fd, &byte, 1, MSG_DONTWAIT) != -1 || errno != EAGAIN || send(fd, "", 0, 0);
    set_alarm(SIG_IGN, 0, 0);
    return failed || handler_failures ? -1 : handler_sends;
}
