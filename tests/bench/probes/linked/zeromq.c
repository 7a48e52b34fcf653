/* Requests and replies through ZeroMQ, until it is killed.
 *
 *   zeromq reply|request ENDPOINT
 *
 * It answers each line of its input with that line and the number of requests so far.
 */
#include "../probe.h"

#include <pthread.h>
#include <zmq.h>

static _Atomic long count;

static void *answer(void *unused) {
    for (char name[64]; scanf("%63s", name) == 1;)
        report(name, count);
    return unused;
}

int main(int argc, char **argv) {
    if (argc != 3)
        errx(2, "usage: zeromq reply|request ENDPOINT");
    char message[MESSAGE] = {0};
    void *peer = zmq_socket(zmq_ctx_new(), is(argv[1], "reply") ? ZMQ_REP : ZMQ_REQ);
    if (is(argv[1], "reply"))
        for (check(zmq_bind(peer, argv[2]), "zmq_bind");;) {
            check(zmq_recv(peer, message, MESSAGE, 0), "zmq_recv");
            check(zmq_send(peer, message, MESSAGE, 0), "zmq_send");
        }
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, answer, NULL)))
        err(1, "pthread_create");
    for (check(zmq_connect(peer, argv[2]), "zmq_connect");; count++) {
        check(zmq_send(peer, message, MESSAGE, 0), "zmq_send");
        check(zmq_recv(peer, message, MESSAGE, 0), "zmq_recv");
    }
}
