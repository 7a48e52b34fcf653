/* Threads that are cancelled or born at awkward moments, or have little stack. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <ucontext.h>
#include <unistd.h>

static int the_socket, clean_up_result;
static volatile int started, may_go_on;

/* Returns 1 if the thread ended by cancellation, 0 if it returned, and -1 if it is still there. */
static int run_and_cancel(void *(*routine)(void *), int fd) {
    pthread_t thread;
    struct timespec deadline;
    void *result;
    the_socket = fd;
    started = may_go_on = 0;
    pthread_create(&thread, 0, routine, 0);
    while (!started) usleep(1000);
    usleep(20000);
    pthread_cancel(thread);
    may_go_on = 1;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += 3;
    return pthread_timedjoin_np(thread, &result, &deadline) ? -1 : result == PTHREAD_CANCELED;
}

static void *receive(void *unused) {
    char byte;
    started = 1;
    recv(the_socket, &byte, 1, 0);
    return unused;
}

static void *receive_asynchronously(void *unused) {
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, 0);
    return receive(unused);
}

int cancel_asynchronously(int fd) { return run_and_cancel(receive_asynchronously, fd); }

static void wait_for_goodbye(void *unused) {
    struct pollfd entry = {the_socket, POLLIN, 0};
    (void)unused;
    clean_up_result = poll(&entry, 1, 20);
}

static void *receive_then_clean_up(void *unused) {
    pthread_cleanup_push(wait_for_goodbye, 0);
    receive(unused);
    pthread_cleanup_pop(0);
    return unused;
}

/* Returns what the clean-up handler's poll did, or -2 if it never returned. */
int cancel_with_clean_up(int fd) {
    clean_up_result = -2;
    run_and_cancel(receive_then_clean_up, fd);
    return clean_up_result;
}

static void *wait_undisturbed(void *unused) {
    struct pollfd entry = {the_socket, POLLIN, 0};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, 0);
    started = 1;
    if (poll(&entry, 1, 100)) return unused;
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, 0);
    return receive(unused);
}

int cancel_while_disabled(int fd) { return run_and_cancel(wait_undisturbed, fd); }

static void *change_namespace(void *unused) {
    started = 1;
    while (!may_go_on) sched_yield();
    unshare(CLONE_NEWUTS);
    return unused;
}

/* unshare is no cancellation point, so the thread returns. */
int cancel_before_unshare(int fd) { return run_and_cancel(change_namespace, fd); }

static void *use_sockets(void *failed) {
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    *(int *)failed = fd < 0 || close(fd) || send(the_socket, "thread", 6, 0) != 6;
    return 0;
}

/* Makes a child behind libc's back, whose second thread uses sockets. Returns its wait status. */
int thread_in_bare_child(int fd) {
    int status = 1;
    pid_t child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
    the_socket = fd;
    if (child == 0) {
        pthread_t thread;
        pthread_create(&thread, 0, use_sockets, &status);
        pthread_join(thread, 0);
        _exit(status);
    }
    waitpid(child, &status, 0);
    return status;
}

static void do_nothing(int signal) { (void)signal; }

/* The flags that sigaction reports after a one-shot handler has run. */
int flags_after_one_shot(void) {
    struct sigaction action = {.sa_handler = do_nothing, .sa_flags = SA_RESETHAND};
    sigaction(SIGUSR1, &action, 0);
    raise(SIGUSR1);
    sigaction(SIGUSR1, 0, &action);
    return action.sa_handler == SIG_DFL ? action.sa_flags & (SA_SIGINFO | SA_RESETHAND) : -1;
}

/* Asks for the peer's name until the peer's FIN has arrived. Returns how often that failed. */
int nameless_moments(int fd) {
    int failures = 0;
    for (int ended = 0; !ended;) {
        for (int i = 0; i < 20000; i++) {
            struct sockaddr_in6 name;
            socklen_t len = sizeof name;
            failures += getpeername(fd, (struct sockaddr *)&name, &len) != 0;
        }
        ended = poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0);
    }
    return failures;
}

static struct sockaddr_in server;
static int round_trips;

static void converse(void) {
    char byte = 0;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    connect(fd, (struct sockaddr *)&server, sizeof server);
    while (round_trips < 200 && send(fd, &byte, 1, 0) == 1 && recv(fd, &byte, 1, 0) == 1)
        if (++round_trips == 100) usleep(100000);
    close(fd);
}

/* Lives a connection's whole life in a coroutine with 16 KiB of stack. Returns its round trips. */
int converse_on_a_small_stack(const struct in_addr *address, int port) {
    enum { GUARD = 1 << 16, SIZE = 16 << 10 };
    static ucontext_t caller, coroutine;
    char *memory = mmap(0, GUARD + SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(memory + GUARD, SIZE, PROT_READ | PROT_WRITE);
    server = (struct sockaddr_in){AF_INET, htons(port), *address, {0}};
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = memory + GUARD, .ss_size = SIZE};
    coroutine.uc_link = &caller;
    makecontext(&coroutine, converse, 0);
    swapcontext(&caller, &coroutine);
    return round_trips;
}
