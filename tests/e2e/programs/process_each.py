"""process_each.py PORT: echoes each connection in a process of its own, which first sends its ID.

The message `udp` makes that process echo datagrams too, on the next port.
"""

import os
import signal
import socket
import sys
import threading

port = int(sys.argv[1])


def echo_datagrams(server: socket.socket) -> None:
    while True:
        server.sendto(*server.recvfrom(65536))


def serve(connection: socket.socket) -> None:
    connection.sendall(os.getpid().to_bytes(4))
    while data := connection.recv(65536):
        if data == b"udp":
            server = socket.socket(type=socket.SOCK_DGRAM)
            server.bind(("", port + 1))
            threading.Thread(target=echo_datagrams, args=[server], daemon=True).start()
        connection.sendall(data)


signal.signal(signal.SIGCHLD, signal.SIG_IGN)
listener = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
while True:
    connection, _ = listener.accept()
    if os.fork() == 0:
        listener.close()
        serve(connection)
        os._exit(0)
    connection.close()
