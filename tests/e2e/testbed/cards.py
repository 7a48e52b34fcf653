"""The stand-in's cards (crates/stand-in/README.md), and a program to put on them."""

import json
import sys
from collections import Counter
from typing import Any

from testbed.lab import PORT, PROGRAMS, Lab, Meter, Process, wait_until


class Card:
    """The card behind a program's `wire0`. Each of the program's rings opens it once."""

    def __init__(self, process: Process) -> None:
        assert process.card_folder
        self._folder, self._pid = process.card_folder, process.popen.pid

    def control(self, words: str) -> None:
        with open(self._folder / "control", "a") as file:
            file.write(words + "\n")

    def opens(self) -> list[Counter[str]]:
        """The figures of each open so far, oldest first. They can be 30 ms old."""
        files = (self._folder / "status").glob(f"{self._pid}.*")
        found = []
        for file in sorted(files, key=lambda file: int(file.suffix[1:])):
            pairs = (line.split("=") for line in file.read_text().split())
            found.append(Counter({name: int(value) for name, value in pairs if value.isdigit()}))
        return found

    def total(self, name: str) -> int:
        return sum(figures[name] for figures in self.opens())


class Puppet:
    """programs/puppet.py under Shunt on `near`, with its echo server on `far`."""

    def __init__(self, lab: Lab, transport: str, **settings: str) -> None:
        self._host = lab.near
        if transport == "udp":
            self.server = lab.far.serve(sys.executable, "-S", PROGRAMS / "udp_echo.py", PORT)
        else:
            self.server = lab.far.serve("socat", f"TCP-LISTEN:{PORT},nodelay", "PIPE")
        argv = (sys.executable, "-S", PROGRAMS / "puppet.py", transport, lab.far.address, PORT)
        self.process = lab.near.start(*argv, shunt=True, adopt="always", **settings)

    @property
    def card(self) -> Card:
        return Card(self.process)

    def call(self, function: str, *arguments: object) -> Any:
        return json.loads(self.process.ask(json.dumps([function, *arguments])))

    def is_bypassed(self) -> bool:
        """Whether the kernel sees nothing of a few more echoes."""
        meter = Meter(self._host)
        self.call("echo", 10)
        return meter.packets() == 0

    def settle(self) -> None:
        wait_until("the kernel no longer carries the echoes", self.is_bypassed)
