"""Threads that wait behind others which only compute are left to the kernel."""

import pytest

from bench.contenders import shunt_on
from bench.match import arrange, probe
from testbed.lab import PATIENCE, PORT, wait_until


@pytest.mark.parametrize("device", ["packet", "xdp"])
def test_starved_threads_go_back_to_the_kernel_and_carry_on(device: str) -> None:
    with arrange(shunt_on(device)) as match:
        match.cores = dict.fromkeys(match.cores, match.cores[match.lab.far])
        match.serve(probe("echo"), "threads", match.address, PORT, plain=True)
        hog = ("timeout", 3 * PATIENCE, "sh", "-c", "while :; do :; done")
        match.lab.far.start(*match.prefix(match.lab.far, plain=True), *hog)
        client = match.start(probe("threads"), match.address, PORT, int(3 * PATIENCE), 8, "poll")
        wait_until("it connects", lambda: match.lab.far.sh("ss -Htn state established"))

        def carried_since_crowded() -> dict[int, int]:
            crowded = (each for each in client.sockets() if each["last_hand_back"] == "crowded")
            return {each["fd"]: each["kernel_rx_packets"] for each in crowded}

        wait_until("all are handed back", lambda: len(carried_since_crowded()) == 8)
        before = carried_since_crowded()

        def all_go_on() -> bool:
            now = carried_since_crowded()
            return all(now.get(fd, 0) > count + 100 for fd, count in before.items())

        wait_until("each of them carries more messages", all_go_on)
        wait_until("the idle ring has closed", lambda: not client.report()["rings"])
        wait_until("its program has gone", lambda: "xdp" not in match.lab.far.sh("ip link"))
        before = carried_since_crowded()
        wait_until("they carry on without it", all_go_on)
