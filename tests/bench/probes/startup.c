/* How many more microseconds a program that does nothing takes, from spawn to exit, when it is
 * given some variables.
 *
 *   startup SECONDS NAME=VALUE...
 */
#include "probe.h"

#include <spawn.h>
#include <sys/wait.h>

enum { MOST = 1000 };

static int64_t time_run(char **environment) {
    pid_t child;
    int status;
    char *command[] = {"true", NULL};
    int64_t start = now();
    if ((errno = posix_spawn(&child, "/bin/true", NULL, NULL, command, environment)))
        err(1, "/bin/true");
    if (check(waitpid(child, &status, 0), "waitpid") && status)
        errx(1, "/bin/true has failed");
    return now() - start;
}

int main(int argc, char **argv) {
    if (argc < 2)
        errx(2, "usage: startup SECONDS NAME=VALUE...");
    static int64_t extra[MOST];
    int count = 0;
    for (int64_t end = now() + atol(argv[1]) * SECOND / 2; count < MOST && now() < end; count++)
        extra[count] = time_run(argv + 2) - time_run(argv + argc);
    report("extra", percentile(extra, count, 50) / MICROSECOND);
}
