"""A client that is told which library's function to send with: handle_echo.py ADDRESS PORT

Each line of input is LIBRARY FUNCTION ROUNDS, with `-` for the global scope. The answer is how many
sends a preloaded tracer.c has seen so far.
"""

import ctypes
import socket
import sys

connection = socket.create_connection((sys.argv[1], int(sys.argv[2])))
everything = ctypes.CDLL(None)
for line in sys.stdin:
    library, function, rounds = line.split()
    send = getattr(everything if library == "-" else ctypes.CDLL(library), function)
    for _ in range(int(rounds)):
        assert send(connection.fileno(), b"ping", 4, 0) == 4
        assert connection.recv(4) == b"ping"
    is_traced = hasattr(everything, "traced_sends")
    print(ctypes.c_int.in_dll(everything, "traced_sends").value if is_traced else 0, flush=True)
