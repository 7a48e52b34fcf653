"""The kernel's own count of TCP segments and UDP datagrams, in this network namespace."""

SENT = ("Tcp:OutSegs", "Udp:OutDatagrams", "Udp6OutDatagrams")
RECEIVED = ("Tcp:InSegs", "Udp:InDatagrams", "Udp6InDatagrams")


def kernel_packets(counters: tuple[str, ...] = SENT + RECEIVED) -> int:
    with open("/proc/net/snmp") as table:
        rows = [line.split() for line in table]
    count = {
        names[0] + name: value
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names, values, strict=False)
    }
    with open("/proc/net/snmp6") as table:
        count.update({name: value for name, value in map(str.split, table)})
    return sum(int(count[key]) for key in counters)
