"""grpc_echo.py PORT [SERVER]: serves an echo method, or calls it as often as its input says."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc  # type: ignore[import-untyped]

port = sys.argv[1]
if len(sys.argv) == 2:
    echo = grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    handler = grpc.method_handlers_generic_handler("Echo", {"Echo": echo})
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    server.add_insecure_port(f"[::]:{port}")
    server.start()
    sys.stdin.read()
else:
    call = grpc.insecure_channel(f"ipv4:{sys.argv[2]}:{port}").unary_unary("/Echo/Echo")
    for line in sys.stdin:
        for turn in range(int(line)):
            # The long ones take several reads, between which gRPC relies on TCP_INQ.
            message = b"%08d" % turn * (20_000 if turn % 50 == 0 else 8)
            assert call(message, timeout=60) == message
        print("done", flush=True)
