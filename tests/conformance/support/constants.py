"""The wire's addresses, the suite's patience, and the numbers that Python's modules lack."""

SUBJECT, PEER, SUBJECT6, PEER6 = "10.77.0.1", "10.77.0.2", "fd77::1", "fd77::2"
GROUP, GROUP2, GROUP6, PORT = "239.7.7.1", "239.7.7.2", "ff15::77:1", 7000

PATIENCE = 3.0  # seconds to wait for something that should happen
QUIET = 0.03  # seconds to watch for something that should not

# What a scenario's `ends` can say of a socket, apart from the reason of a hand-back.
ACCELERATED, CLOSED = "accelerated", "closed"
PROBE_MESSAGES = 20  # how many more an accelerated socket carries once its scenario is over

IP_PKTINFO, IP_RECVTTL, SO_TIMESTAMP, MSG_WAITFORONE = 8, 12, 29, 0x10000
SO_TIMESTAMPNS, SO_TIMESTAMPING = 35, 37
IP_ADD_SOURCE_MEMBERSHIP, IP_DROP_SOURCE_MEMBERSHIP = 39, 40
UDP_SEGMENT, UDP_GRO = 103, 104
TCP_REPAIR, UDP_CORK, IP_RECVERR = 19, 1, 11
