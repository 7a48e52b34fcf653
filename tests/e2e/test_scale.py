"""Memory grows no faster than the job. scripts/soak also times it."""

import pytest

from testbed.lab import Lab
from testbed.scaling import cost

pytestmark = pytest.mark.needs_shunt


@pytest.mark.parametrize("device", ["packet"])
@pytest.mark.parametrize(("job", "kib_each"), [("sockets", 8), ("groups", 3)])
def test_each_socket_takes_a_few_kilobytes(lab: Lab, job: str, kib_each: int) -> None:
    figures = cost(lab, job, 300)

    assert figures["accelerated"] >= 300
    assert figures["KiB"] < 400 + kib_each * 300
