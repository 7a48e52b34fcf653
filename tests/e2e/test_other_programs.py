"""Programs that Shunt may or may not accelerate still give the right answers."""

import dataclasses
import hashlib
import json

import pytest

from testbed.clients import echo
from testbed.lab import PORT, Lab
from testbed.servers import LARGE_PAGE, start_nginx
from testbed.streams import MEGABYTE, End, Tools, finish


@pytest.mark.parametrize("mode", ["--zerocopy", "--reverse", "--udp"])
def test_iperf3(lab: Lab, mode: str) -> None:
    size = MEGABYTE // 16 if mode == "--udp" else 64 * MEGABYTE
    server = lab.far.serve("iperf3", "--server", "--one-off", "--port", PORT, shunt=True)

    client = ("iperf3", "--client", lab.far.address, "--port", PORT, "--bytes", size, "--json")
    report = json.loads(lab.near.start(*client, mode, shunt=True, adopt="always").finish())

    server.finish()
    assert "error" not in report
    # iperf3 stops counting at the receiver as soon as the sender is done.
    assert report["end"]["sum_sent"]["bytes"] >= size
    assert report["end"]["sum_received"]["bytes"] >= size / 2
    if mode == "--udp":
        assert report["end"]["sum"]["lost_packets"] == 0


def test_curl_with_tls(lab: Lab) -> None:
    address, pem = lab.far.address, lab.folder / "server.pem"
    lab.far.sh(f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                   -subj /CN=lab -addext subjectAltName=IP:{address} \
                   -keyout {pem} -out {pem}""")
    start_nginx(lab.far, certificate=str(pem))

    curl = (
        "curl",
        "-sSf",
        "--cacert",
        pem,
        f"https://{address}:{PORT}/large?[1-20]",
        "-o",
        "got#1",
    )
    lab.near.start(*curl, shunt=True, adopt="always").finish()

    assert [page.read_bytes() == LARGE_PAGE for page in lab.folder.glob("got*")] == [True] * 20


@pytest.mark.parametrize("adopt", ["auto", "always"])
def test_io_uring(lab: Lab, tools: Tools, adopt: str) -> None:
    lab.near.serve(tools.uring_echo, PORT, shunt=True, adopt=adopt)

    for _ in range(2):
        with lab.far.connect(lab.near) as connection:
            echo([connection], 300)


def test_a_static_binary(lab: Lab, tools: Tools) -> None:
    static = dataclasses.replace(tools, stream=tools.static_stream)
    far = End(tools, lab.far, lab.far.address, "--echo")

    near = End(static, lab.near, lab.far.address, "--send", MEGABYTE, shunt=True, adopt="always")

    assert finish(near, far) == 2 * MEGABYTE


def test_a_shell_pipeline(lab: Lab) -> None:
    lab.far.serve("socat", f"TCP-LISTEN:{PORT}", "EXEC:cat")
    lines = 100_000
    # The shell uses the connection itself, then shares it with two other programs at once.
    script = f"""
        exec 3<>/dev/tcp/{lab.far.address}/{PORT}
        for word in {{1..100}}; do
            echo $word >&3; read -r reply <&3; test $reply = $word
        done
        seq {lines} >&3 &
        head -n {lines} <&3 | sha256sum"""

    output = lab.near.start("bash", "-ec", script, shunt=True, adopt="always").finish()

    numbers = "".join(f"{number}\n" for number in range(1, lines + 1))
    assert output.split()[0] == hashlib.sha256(numbers.encode()).hexdigest()
