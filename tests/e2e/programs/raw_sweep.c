/* Fills a connection and says how much it took. At a line of input, it closes every descriptor
 * without libc, and writes a byte through each of as many new ones.  raw_sweep ADDRESS PORT */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "raw_call.h"

enum { LIMIT = 512, FILES = 500 };

int main(int argc, char **argv) {
    struct sockaddr_in peer = {.sin_family = AF_INET};
    if (argc != 3 || !inet_pton(AF_INET, argv[1], &peer.sin_addr))
        errx(2, "usage: raw_sweep ADDRESS PORT");
    peer.sin_port = htons(atoi(argv[2]));
    /* With no room above the limit, Shunt's descriptors have numbers that the files will get. */
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT});
    setlinebuf(stdout);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (struct sockaddr *)&peer, sizeof peer))
        err(1, "connect");
    static char block[4096];
    long total = 0;
    for (long len; (len = send(fd, block, sizeof block, MSG_DONTWAIT)) > 0;)
        total += len;
    printf("%ld\n", total);

    getchar();
    raw_call(SYS_close_range, fd, ~0U, 0, 0);
    for (int count = 0; count < FILES; count++)
        if (write(open("file", O_WRONLY | O_CREAT | O_APPEND, 0600), "x", 1) != 1)
            err(1, "file %d", count);
    puts("written");
    while (getchar() != EOF)
        ;
}
