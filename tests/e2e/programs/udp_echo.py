"""A UDP echo server that prints each source port when it first sees it: udp_echo.py PORT."""

import signal
import socket
import sys

# A shell that runs the tests in the background has it ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
server = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
server.bind(("::", int(sys.argv[1])))
seen = set()
while True:
    data, source = server.recvfrom(65536)
    if source[1] not in seen:
        seen.add(source[1])
        print(source[1], flush=True)
    server.sendto(data, source)
