/* Fills a connection's send buffer, and then ends in a chosen way.
 *
 *   mortal ADDRESS PORT init|alone ENDING
 *
 * It sends ENDING in a message of NAME_LEN bytes, echoes until it is sent a '!', fills the buffer,
 * prints how many bytes that took, and ends when its input does. Run it as process 1 of a PID
 * namespace, so that the watcher dies with it. With `init` it forks first, like `docker run --init`:
 * the parent prints the child's wait status, and exits at once.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define NAME_LEN 32

static const char *ending;
static int connection;
static volatile int *volatile nowhere;

static int is(const char *name) { return strcmp(ending, name) == 0; }

static void reset_and_raise(int number) {
    signal(number, SIG_DFL);
    raise(number);
}

static void only_raise(int number) { raise(number); }
static void do_nothing(int number) { (void)number; }
static void leave(int number) { _exit(number); }

static void handle(int number, void (*handler)(int), int flags) {
    struct sigaction action = {.sa_handler = handler, .sa_flags = flags};
    if (sigaction(number, &action, NULL) != 0) err(1, "sigaction");
}

static void *overflow(void *above) {
    volatile char frame[1000];
    frame[0] = above != NULL;
    if (!nowhere) overflow((void *)frame);
    return frame[0] ? NULL : above;
}

static void ring_alarm_soon(void) {
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 20000}, NULL);
}

static void *raise_term(void *unused) {
    raise(SIGTERM);
    return unused;
}

/* Shunt faults as it copies these pages, with its lock held. Linux fails the call, and the process
 * then dies of the same fault. */
static void send_from_empty_file(void) {
    int file = memfd_create("empty", 0);
    char *pages = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    setsockopt(connection, SOL_SOCKET, SO_SNDBUFFORCE, &(int){1 << 24}, sizeof(int));
    send(connection, pages, 4096, MSG_DONTWAIT);
    pages[0] = 1;
}

static void end(void) {
    pthread_t thread;
    sigset_t none, term;
    int ends[2];
    char byte;
    sigemptyset(&none);
    sigemptyset(&term);
    sigaddset(&term, SIGTERM);

    if (is("term")) kill(getpid(), SIGTERM);
    if (is("realtime")) sigqueue(getpid(), SIGRTMIN + 3, (union sigval){0});
    if (is("pipe") && pipe(ends) == 0 && close(ends[0]) == 0 && write(ends[1], "x", 1) < 0) exit(2);
    if (is("fault")) *nowhere = 1;
    if (is("abort")) abort();
    if (is("abort_past_handler")) handle(SIGABRT, do_nothing, 0), abort();
    if (is("abort_ignored")) signal(SIGABRT, SIG_IGN), abort();
    if (is("overflow")) overflow(NULL);
    if (is("overflow_in_thread")) pthread_create(&thread, NULL, overflow, NULL), pause();
    if (is("reset_and_raise")) handle(SIGHUP, reset_and_raise, 0), raise(SIGHUP);
    if (is("one_shot")) handle(SIGINT, only_raise, SA_RESETHAND), raise(SIGINT);
    if (is("one_shot_fault")) handle(SIGSEGV, do_nothing, SA_RESETHAND), *nowhere = 1;
    if (is("unblocked_by_ppoll")) {
        sigprocmask(SIG_BLOCK, &term, NULL);
        raise(SIGTERM);
        ppoll(NULL, 0, NULL, &none);
    }
    if (is("in_other_thread")) pthread_create(&thread, NULL, raise_term, NULL), pause();
    if (is("while_blocked")) ring_alarm_soon(), recv(connection, &byte, 1, 0);
    if (is("while_spinning")) {
        ring_alarm_soon();
        for (long turn = 0; turn < 1L << 28; turn++) recv(connection, &byte, 1, MSG_DONTWAIT);
    }
    if (is("fault_in_call")) send_from_empty_file();
    if (is("exit_from_fault_in_call")) handle(SIGBUS, leave, 0), send_from_empty_file();
    if (is("ignored_by_init")) {
        ring_alarm_soon();
        kill(1, SIGTERM);
        _exit(usleep(50000) == 0 ? 7 : 8);
    }
    if (is("_exit")) _exit(3);
    if (is("exit_group")) syscall(SYS_exit_group, 4);
    if (is("quick_exit")) quick_exit(5);
    errx(1, "%s did not end the process", ending);
}

static void talk(void) {
    static char bytes[1 << 16];
    char name[NAME_LEN] = {0};
    long accepted = 0;
    ssize_t len;
    strncpy(name, ending, NAME_LEN - 1);
    send(connection, name, NAME_LEN, 0);
    while ((len = recv(connection, bytes, sizeof bytes, 0)) > 0 && !(len == 1 && *bytes == '!'))
        send(connection, bytes, len, 0);
    memset(bytes, 0, sizeof bytes);
    while ((len = send(connection, bytes, sizeof bytes, MSG_DONTWAIT)) > 0) accepted += len;
    printf("%ld\n", accepted);
    fflush(stdout);
}

int main(int count, char **words) {
    if (count != 5) errx(1, "usage: mortal ADDRESS PORT init|alone ENDING");
    ending = words[4];
    pid_t child = strcmp(words[3], "init") == 0 ? fork() : 0;
    if (child != 0) {
        int status;
        waitpid(child, &status, 0);
        dprintf(STDOUT_FILENO, "%d\n", status);
        _exit(0);
    }
    struct sockaddr_in peer = {.sin_family = AF_INET, .sin_port = htons(atoi(words[2]))};
    inet_pton(AF_INET, words[1], &peer.sin_addr);
    connection = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(connection, (struct sockaddr *)&peer, sizeof peer) != 0) err(1, "connect");
    talk();
    while (getchar() != EOF) {}
    end();
}
