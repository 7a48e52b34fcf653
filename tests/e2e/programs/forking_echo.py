"""forking_echo.py PORT: echoes one connection, then leaves behind a child that holds all it had."""

import os
import socket
import sys

connection, _ = socket.create_server(("", int(sys.argv[1]))).accept()
while (data := connection.recv(65536)) != b"fork":
    connection.sendall(data)
if os.fork() == 0:
    # Until the test closes its input.
    sys.stdin.read()
