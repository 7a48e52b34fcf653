"""Who takes part, and how a program is started under each."""

from dataclasses import dataclass, field
from enum import Flag, auto
from pathlib import Path

from testbed.lab import SHUNT, WITH_MODEL

DEVICES = ("packet", "xdp", "model", "mlx5", "local")
# libvma looks for its daemon under /run, and must not find the host's.
HIDE_RUN = ("sh", "-ec", 'mount -t tmpfs tmpfs /run; exec "$@"', "hide-run")


class Kind(Flag):
    KERNEL = auto()
    SPINNING = auto()  # the kernel, with a program that polls where Shunt would
    SHUNT = auto()
    PEER = auto()
    # These two drive a card through rdma-core, and so run on the stand-in.
    SHUNT_ON_CARD = auto()
    PEER_ON_CARD = auto()
    LOCAL = auto()  # Shunt with no device, between two programs on one host
    BARE = auto()  # a transport with no sockets and no protocol on top

    ON_WIRE = KERNEL | SHUNT | PEER
    ON_CARD = SHUNT_ON_CARD | PEER_ON_CARD
    PEERS = PEER | PEER_ON_CARD


@dataclass(frozen=True)
class Contender:
    name: str
    kind: Kind
    library: Path | None = None
    variables: dict[str, str] = field(default_factory=dict)

    def launcher(
        self, folder: Path, profile: str, settings: dict[str, str], card: list[str]
    ) -> list[object]:
        """The words to put before a command. `adopt="always"` sets SHUNT_ADOPT, and so on."""
        if not self.library:
            return []
        if self.kind in Kind.PEERS:
            variables = libvma_variables(folder, profile)
        else:
            settings = {"profile": profile} | settings
            if self.name == "model":
                settings["model_cable"] = str(folder / "cable")
            variables = {f"SHUNT_{name.upper()}": value for name, value in settings.items()}
        words: list[object] = []
        preload = str(self.library)
        if self.kind in Kind.ON_CARD:
            words += [*WITH_MODEL, "--dir", folder / "card"]
            words += [word for control in card for word in ("--set", control)]
            words += ["--mount-sysfs", "--", *HIDE_RUN] if self.kind in Kind.PEERS else ["--"]
            preload += f":{WITH_MODEL[-1]}"
        variables |= self.variables | {"LD_PRELOAD": preload}
        return [*words, "env", *(f"{name}={value}" for name, value in variables.items())]


KERNEL = Contender("kernel", Kind.KERNEL)
SPINNING = Contender("kernel-spinning", Kind.SPINNING)


def shunt_on(device: str) -> Contender:
    if device == "local":
        return Contender(device, Kind.LOCAL, SHUNT.with_name("libshunt.so"))
    kind = Kind.SHUNT_ON_CARD if device == "mlx5" else Kind.SHUNT
    variables = {"SHUNT_INTERFACES": "wire0", "SHUNT_DEVICE": device}
    return Contender(device, kind, SHUNT.with_name("libshunt.so"), variables)


def floor_of(device: str) -> Contender | None:
    transport = {"packet": "packet", "xdp": "xdp", "model": "memory"}.get(device)
    return Contender(f"bare-{transport}", Kind.BARE) if transport else None


def peer(library: Path, variables: dict[str, str]) -> Contender:
    kind = Kind.PEER_ON_CARD if b"libibverbs.so" in library.read_bytes() else Kind.PEER
    return Contender(library.name, kind, library.resolve(), variables)


def libvma_variables(folder: Path, profile: str) -> dict[str, str]:
    """Gives libvma the matching profile, ordinary pages, and a place for its files in the lab."""
    variables = {"VMA_SPEC": "ultra-latency"} if profile == "latency" else {}
    # That profile has too few TCP segments for more than 15 connections.
    variables |= {"VMA_TX_SEGS_TCP": "4096"} if variables else {}
    variables |= dict.fromkeys(["VMA_VMAD_NOTIFY_DIR", "VMA_STATS_SHMEM_DIR"], str(folder / "vma"))
    return variables | {"VMA_MEM_ALLOC_TYPE": "0", "VMA_TRACELEVEL": "warn"}
