"""Fixtures. Every test that takes a lab runs once on each device, unless it names its own."""

import resource
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("cards", "clients", "crowds", "hubs", "lab", "links", "streams")

from testbed.lab import SHUNT, Lab, RoutedLab  # noqa: E402
from testbed.streams import Tools  # noqa: E402


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--device",
        action="append",
        choices=["packet", "model", "mlx5", "verbs", "kernel"],
        help="run on this device alone; `kernel` checks the tests themselves, without Shunt",
    )


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("device") == ["kernel"]:
        config.option.markexpr = "not needs_shunt"
    elif not SHUNT.exists():
        raise pytest.UsageError(f"{SHUNT} is missing: run `scripts/test build`")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marks = metafunc.definition.iter_markers("parametrize")
    if "device" in metafunc.fixturenames and all("device" not in mark.args[0] for mark in marks):
        devices = ["packet", "model"]
        if metafunc.definition.get_closest_marker("on_cards_too"):
            devices += ["mlx5", "verbs"]
        metafunc.parametrize("device", metafunc.config.getoption("device") or devices)


@pytest.fixture
def lab(device: str) -> Iterator[Lab]:
    with ExitStack() as cleanup:
        lab = Lab(device, cleanup)
        lab.join(77, (lab.near, "wire0"), (lab.far, "wire0"))
        yield lab


@pytest.fixture
def routed(device: str) -> Iterator[RoutedLab]:
    with ExitStack() as cleanup:
        yield RoutedLab(device, cleanup)


@pytest.fixture(scope="session")
def tools(tmp_path_factory: pytest.TempPathFactory) -> Tools:
    return Tools.build(tmp_path_factory.mktemp("tools"))
