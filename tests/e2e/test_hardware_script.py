"""scripts/test-hardware, on two stand-in cards. Its sockperf stages run for a time, so not here."""

import pytest

from testbed.lab import PATIENCE, REPOSITORY, SHUNT, WITH_MODEL, Lab, Process

pytestmark = [pytest.mark.needs_shunt, pytest.mark.parametrize("device", ["mlx5"])]


def validate(lab: Lab, *stages: str, peer_card: str = "") -> Process:
    (lab.folder / "fabric").mkdir()
    card = (*WITH_MODEL, "--set", f"fabric={lab.folder}/fabric")
    peer = ("nsenter", f"--net={lab.far.namespace.path}", *card, peer_card, "--")
    return lab.near.start(
        *("env", f"TMPDIR={lab.folder}", *card, "--", REPOSITORY / "scripts/test-hardware"),
        *("--interface", "wire0", "--peer", " ".join(map(str, peer)), "--quick"),
        *("--peer-address", lab.far.address, "--shunt", SHUNT, *stages),
    )


def test_sound_cards_pass(lab: Lab) -> None:
    report = validate(lab, "doctor", "ping", "write-ring", "bulk").finish()
    assert report.count("\nok ") == 2 + 6 + 2 + 2
    assert "no figure below is a hardware figure" in report


def test_a_faulty_card_fails_with_its_cause(lab: Lab) -> None:
    run = validate(lab, "doctor", peer_card="--set memlock=0")
    assert run.popen.wait(PATIENCE) == 1
    assert "FAILED  doctor, on the peer" in run.stdout
    assert "cannot register memory" in run.stdout
    (report,) = lab.folder.glob("shunt-hardware.*.txt")
    text = report.read_text()
    assert all(it in text for it in ("FAILED  doctor", "cannot register memory", "SHUNT_MODEL"))
