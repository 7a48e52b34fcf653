"""Fixtures. Every test that takes a lab runs once on each device, unless it names its own."""

import random
import resource
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("cards", "clients", "lab", "streams")

from lab import PROGRAMS, SHUNT, Lab, RoutedLab  # noqa: E402
from streams import Tools  # noqa: E402

# A prime, so that no buffer or segment size can hide a repeated or missing stretch.
PATTERN_PERIOD = 1_000_003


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
        raise pytest.UsageError(f"{SHUNT} is missing: run `cargo build --release`")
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
    folder = tmp_path_factory.mktemp("tools")
    built = Tools(*(folder / name for name in ("stream", "static", "uring_echo", "pattern")))
    for output, source, *flags in [
        (str(built.stream), "stream.c"),
        (str(built.static_stream), "stream.c", "-static"),
        (str(built.uring_echo), "uring_echo.c", "-luring"),
    ]:
        compiler = ["cc", "-O2", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([*compiler, "-o", output, PROGRAMS / source, *flags], check=True)
    built.pattern.write_bytes(random.Random(0).randbytes(PATTERN_PERIOD))
    return built
