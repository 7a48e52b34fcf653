"""Each cause that `shunt doctor` reports, brought about in a private namespace."""

import json

import pytest

from testbed.lab import PATIENCE, PORT, PROGRAMS, SHUNT, Lab, Process, wait_until

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["packet"])]

NOBODY = "setpriv --reuid=65534 --regid=65534 --clear-groups"
POWERLESS = "setpriv --bounding-set=-all --inh-caps=-all"
BRIDGE = "ip link add br0 type bridge; ip link set wire0 master br0"
CARD = """mkdir -p sys/class/infiniband/mlx5_0/device/net/wire0; export SYSFS_PATH=$PWD/sys
    ip -o link show wire0 | cut -d: -f1 > sys/class/infiniband/mlx5_0/device/net/wire0/ifindex"""

SHAPER = "tc qdisc add dev wire0 root tbf rate 1gbit burst 1m latency 50ms"


def chain(kind: str, hook: str, rule: str) -> str:
    return f"nft 'table inet t {{ chain c {{ type {kind} hook {hook} priority 0; {rule}; }}; }}'"


# A script in which `$doctor` is the command, and the check and level that it must report.
HOST_CAUSES = [
    ("setarch --uname-2.6 $doctor", "kernel warning"),
    (f"cp {SHUNT} .; ./shunt doctor --json", "library problem"),
    ("SHUNT_SPIN=long $doctor", "settings problem"),
    ("echo use > rules; SHUNT_RULES=rules $doctor", "settings problem"),
    ("mount -t tmpfs -o ro none $SHUNT_STATS_DIR; $doctor", "stats_dir warning"),
    (f"{POWERLESS} $doctor", "capabilities problem"),
    ("setpriv --bounding-set=-bpf,-sys_admin $doctor", "capabilities problem"),
    (f"{POWERLESS} $doctor", "firewall_unread note"),
    ("unshare --map-root-user $doctor", "user_namespace problem"),
    (f"{CARD}; ulimit -l 64; setpriv --bounding-set=-ipc_lock $doctor", "locked_memory warning"),
    ("echo HugePages_Free: 0 > m; mount --bind m /proc/meminfo; $doctor", "huge_pages note"),
    (f"{CARD}; touch libmlx5.so.1; LD_LIBRARY_PATH=. $doctor", "rdma_core problem"),
    (f"{CARD}; mount -t tmpfs none /dev; $doctor", "uverbs warning"),
    (f"{CARD}; $doctor", "self_test warning"),
    ("./confined $doctor", "netlink problem"),
    ("$doctor -i absent0", "interface_missing problem"),
    ("$doctor -i lo", "interface_kind problem"),
    ("ip link set wire0 down; $doctor -i wire0", "interface_down problem"),
    ("ip link add v0 type veth; ip link set v0 up; $doctor -i v0", "interface_carrier problem"),
    (f"{BRIDGE}; $doctor -i wire0", "interface_member problem"),
    ("ip address flush wire0; $doctor -i wire0", "interface_address problem"),
    ("SHUNT_DEVICE=mlx5 $doctor -i wire0", "interface_card problem"),
    ("$doctor", "interface_unnamed note"),
    (f"{CARD}; SHUNT_DEVICE=packet $doctor", "interface_unnamed note"),
    ("ip link delete wire0; $doctor", "no_interface problem"),
    (f"{chain('filter', 'input', 'limit rate 9/day drop')}; $doctor", "firewall_input warning"),
    (f"{SHAPER}; $doctor", "firewall_output note"),
    (f"{chain('nat', 'postrouting', 'masquerade')}; $doctor", "nat warning"),
    ("ip xfrm policy add dst 10.9.9.9 dir out action block; $doctor", "ipsec warning"),
]  # fmt: skip

# A script that ends by becoming a program that reads its input, and the problem with that program.
PROCESS_CAUSES = [
    ("exec cat", "not_preloaded problem"),
    ("cc -static -o cat idle.c; exec $run ./cat", "static problem"),
    ("cc -m32 -nostdlib -static -o cat ../idle32.s; exec $run ./cat", "32_bit problem"),
    (f"cp /bin/cat .; setcap cap_net_raw+p cat; exec $run {NOBODY} ./cat", "setcap problem"),
    ("cp /bin/cat .; chown 65534 cat; chmod u+s cat; exec $run ./cat", "setuid problem"),
    (f"cc -DWITH_NOTE -o cat idle.c {PROGRAMS}/go_like.c; exec $run ./cat", "go problem"),
    ("exec $run cat", "no_counters warning"),
    ("exec ./confined $run cat", "seccomp warning"),
    (f"exec {POWERLESS} $run cat", "capabilities problem"),
    ("cc -DDROP -o cat idle.c; exec $run ./cat", "dropped_privileges problem"),
    ("exec unshare --map-root-user $run cat", "user_namespace problem"),
    ("exec $run env SHUNT_SPIN=long cat", "settings warning"),
]

IDLE = """#include <unistd.h>
int main(void) {
#ifdef DROP
    if (setuid(65534)) return 1;
#endif
    for (char c; read(0, &c, 1) == 1 && write(1, &c, 1) == 1;) {}
}
"""
# The same for i386, without a C library: read, write, and again until the input ends.
IDLE_32 = """.globl _start
_start: mov $3, %eax; xor %ebx, %ebx; mov %esp, %ecx; mov $1, %edx; int $0x80
    cmp $1, %eax; jne end
    mov $4, %eax; mov $1, %ebx; int $0x80; jmp _start
end: mov $1, %eax; int $0x80
"""
# Runs its arguments with socket() refused, as a unit's RestrictAddressFamilies does.
CONFINED = """#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(int count, char **words) {
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_socket, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EAFNOSUPPORT),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, code})) return 1;
    return execvp(words[1], words + 1);
}
"""


def start(lab: Lab, script: str) -> Process:
    """Runs a script on the near host, with private mounts and a folder that honours setuid."""
    lab.write("idle.c", IDLE)
    lab.write("idle32.s", IDLE_32)
    lab.write("confined.c", CONFINED)
    prelude = f"""doctor='{SHUNT} doctor --json'; run='{SHUNT} run -i wire0 --'
        mkdir work; mount -t tmpfs -o mode=755 none work; cp *.c work; cd work"""
    if "confined" in script:
        prelude += "; cc -o confined confined.c"
    return lab.near.start("unshare", "--mount", "sh", "-ec", f"{prelude}; {script}")


def findings(doctor: Process) -> dict[str, str]:
    """Each finding's message, under its check and level."""
    status = doctor.popen.wait(PATIENCE)
    assert doctor.stdout, doctor
    found = json.loads(doctor.stdout)["findings"]
    assert status == any(finding["level"] == "problem" for finding in found)
    assert all(finding["fix"] for finding in found if finding["level"] != "ok")
    return {f"{finding['check']} {finding['level']}": finding["message"] for finding in found}


def examine(lab: Lab, program: Process) -> dict[str, str]:
    return findings(lab.far.start(SHUNT, "doctor", "--json", "--pid", program.popen.pid))


def echoing(program: Process) -> Process:
    """Waits until the last program of a script is the one that runs."""
    assert program.popen.stdin
    program.popen.stdin.write(b"ready")
    program.popen.stdin.flush()
    wait_until("it echoes", lambda: program.stdout == "ready" or program.popen.poll() is not None)
    program.assert_running()
    return program


def test_a_sound_host_has_no_problem_and_its_card_is_found(lab: Lab) -> None:
    plain = findings(lab.near.start(SHUNT, "doctor", "--json", "-i", "wire0"))
    assert {name.split()[1] for name in plain} <= {"ok", "note"}
    assert "mlx5_0" in findings(start(lab, f"{CARD}; $doctor"))["interface ok"]


@pytest.mark.parametrize(("script", "cause"), HOST_CAUSES, ids=[case[1] for case in HOST_CAUSES])
def test_host(lab: Lab, script: str, cause: str) -> None:
    assert cause in findings(start(lab, script))


@pytest.mark.parametrize(
    ("script", "cause"), PROCESS_CAUSES, ids=[case[1] for case in PROCESS_CAUSES]
)
def test_process(lab: Lab, script: str, cause: str) -> None:
    assert cause in examine(lab, echoing(start(lab, script)))


def test_run_says_when_nothing_can_be_preloaded(lab: Lab) -> None:
    # The first bytes of a 32-bit executable are enough for --strict to refuse it.
    old = lab.write("old", b"\x7fELF\x01" + bytes(64))
    static = lab.folder / "static"
    lab.near.sh(f"cc -static -o {static} {lab.write('idle.c', IDLE)}")

    assert lab.near.start(SHUNT, "run", static).finish() == ""
    assert "linked statically" in lab.processes[-1].stderr
    refused = lab.near.start(SHUNT, "run", "--strict", old)
    assert refused.popen.wait(PATIENCE) == 1 and "32-bit" in refused.stderr
    for script in f"exec {static}", f"{static} || exit":
        shell = lab.near.start("sh", "-ec", f"ldconfig -V; {script}", shunt=True, strict="1")
        assert shell.popen.wait(PATIENCE) == 1 and f"{static} is linked statically" in shell.stderr


@pytest.mark.parametrize(
    ("interface", "causes"),
    [("wire0", {"accelerated ok", "on_kernel note"}), ("absent0", {"no_device problem"})],
)
def test_a_server_s_sockets_are_explained(lab: Lab, interface: str, causes: set[str]) -> None:
    shunt = (SHUNT, "run", "--adopt", "always", "--interface", interface)
    server = lab.near.serve(*shunt, "redis-server", "--port", PORT, "--protected-mode", "no")
    client = lab.far.connect(lab.near)
    client.sendall(b"PING\r\n")
    assert client.recv(7) == b"+PONG\r\n"

    assert causes <= examine(lab, server).keys()
