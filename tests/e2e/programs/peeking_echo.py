"""An echo server that peeks before each receive: peeking_echo.py tcp|udp PORT.

The message `pause` makes it stop reading until its input ends.
"""

import socket
import sys

if sys.argv[1] == "tcp":
    server, _ = socket.create_server(("", int(sys.argv[2]))).accept()
else:
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind(("", int(sys.argv[2])))
while server.recv(1, socket.MSG_PEEK):
    server.recv(65536, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    data, source = server.recvfrom(65536)
    if data == b"pause":
        print("paused", flush=True)
        sys.stdin.read()
    elif source:
        server.sendto(data, source)
    else:
        server.sendall(data)
