"""quic_like.py PORT: an echo server that uses its socket as QUIC stacks do.

It answers what it reads, merged or not, with one segmented send, and marks that for ECN both by
option and by control message. Its input asks how many merged reads there have been.
"""

import socket
import struct
import sys
import threading

UDP_SEGMENT, UDP_GRO, ECT_0 = 103, 104, 2
s = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
s.setsockopt(socket.IPPROTO_UDP, UDP_GRO, 1)
s.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
s.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
s.bind(("", int(sys.argv[1])))
merged_reads = 0


def serve() -> None:
    global merged_reads
    while True:
        data, control, _, client = s.recvmsg(1 << 16, 256)
        values = {(level, kind): value for level, kind, value in control}
        merged = values.get((socket.IPPROTO_UDP, UDP_GRO))
        merged_reads += merged is not None
        size = struct.unpack("i", merged)[0] if merged else len(data)
        source = socket.IPPROTO_IPV6, socket.IPV6_PKTINFO
        s.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, ECT_0)
        control = [
            (*source, values[source]),
            (socket.IPPROTO_IPV6, socket.IPV6_TCLASS, struct.pack("i", ECT_0)),
            (socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", size)),
        ]
        s.sendmsg([data, data], control, 0, client)


threading.Thread(target=serve, daemon=True).start()
for _ in sys.stdin:
    print(merged_reads, flush=True)
