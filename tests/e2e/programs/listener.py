"""Serves IPv4 and IPv6 on one socket: listener.py udp|tcp PORT.

It prints each datagram. It echoes each connection in turn, and prints what ended it.
"""

import socket
import sys

kind = {"udp": socket.SOCK_DGRAM, "tcp": socket.SOCK_STREAM}[sys.argv[1]]
server = socket.socket(socket.AF_INET6, kind)
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, kind == socket.SOCK_STREAM)
server.bind(("::", int(sys.argv[2])))

while kind == socket.SOCK_DGRAM:
    datagram, sender = server.recvfrom(2000)
    print(datagram, *sender[:2], flush=True)

server.listen()
while True:
    ending = "end of file"
    with server.accept()[0] as connection:
        try:
            while data := connection.recv(2000):
                connection.sendall(data)
        except OSError as error:
            ending = str(error)
    print(ending, flush=True)
