/* Requests and replies a second, through ZeroMQ.
 *
 *   zeromq ENDPOINT [SECONDS]
 *
 * Without SECONDS it is the server, and runs until it is killed.
 */
#include "../probe.h"

#include <zmq.h>

int main(int argc, char **argv) {
    if (argc < 2 || argc > 3)
        errx(2, "usage: zeromq ENDPOINT [SECONDS]");
    char message[MESSAGE] = {0};
    void *peer = zmq_socket(zmq_ctx_new(), argc == 2 ? ZMQ_REP : ZMQ_REQ);
    if (argc == 2)
        for (check(zmq_bind(peer, argv[1]), "zmq_bind");;) {
            check(zmq_recv(peer, message, MESSAGE, 0), "zmq_recv");
            check(zmq_send(peer, message, MESSAGE, 0), "zmq_send");
        }
    check(zmq_connect(peer, argv[1]), "zmq_connect");
    long count = 0;
    for (int64_t end = now() + atol(argv[2]) * SECOND; now() < end; count++) {
        check(zmq_send(peer, message, MESSAGE, 0), "zmq_send");
        check(zmq_recv(peer, message, MESSAGE, 0), "zmq_recv");
    }
    report("rate", count / atof(argv[2]));
}
