/* A library that starts and writes as one from `go build -buildmode=c-shared` does. */
#include <pthread.h>
#include <sys/syscall.h>

#include "raw_call.h"

#ifdef WITH_NOTE
__asm__(".pushsection .note.go.buildid, \"a\", %note\n"
        ".balign 4\n .long 4, 4, 4\n .ascii \"Go\\0\\0abcd\"\n"
        ".popsection");
#else
void crosscall2(void) {}
#endif

static void *runtime(void *unused) { return unused; }

__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, runtime, NULL);
    pthread_join(thread, NULL);
}

long raw_send(long fd, long data, long len) { return raw_call(SYS_write, fd, data, len, 0); }
