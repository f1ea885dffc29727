"""What the tests and the examples in docstrings share: options, skips and hypothesis settings."""

import functools
import importlib.util
import zlib
from collections import defaultdict

import hypothesis
import numpy as np
import pytest

import cukern as ck
from cukern._cuda import libraries, runtime
from tests import emulator
from tests.dist import launch
from tests.helpers import sass
from tests.helpers.support import OUTSIDE_SAMPLE

# The option that turns each marker's skip into a failure.
REQUIRED_BY = {
    **dict.fromkeys(["gpu", "hopper", "huge"], "--require-gpu"),
    **dict.fromkeys(["compiler", "emulator"], "--require-compiler"),
    "mpi": "--require-mpi",
}

# Optional packages, and the files that cannot be collected without them.
NEEDED_BY = {
    "torch": ["cukern/torch.py", "cukern/_torch", "docs/torch.md"],
    "transformers": ["cukern/_torch/models.py", "cukern/_torch/patterns.py", "docs/torch.md"],
}
collect_ignore = [path for name, paths in NEEDED_BY.items() if not importlib.util.find_spec(name) for path in paths]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, tests that lack their GPU")
    parser.addoption("--require-compiler", action="store_true", help="fail, not skip, without NVRTC, nvdisasm or g++")
    parser.addoption("--require-mpi", action="store_true", help="fail, not skip, without mpi4py or mpirun")
    parser.addoption("--all-variants", action="store_true", help="run every variant and every case, not a sample")
    parser.addoption("--examples", type=int, default=20, help="hypothesis examples for each property")
    parser.addoption("--no-pool", action="store_true", help="allocate each array alone, for compute-sanitizer")


def pytest_configure(config):
    hypothesis.settings.register_profile(
        "cukern",
        max_examples=config.getoption("--examples"),
        derandomize=True,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("cukern")


@functools.cache
def lack(marker):
    """Why tests with this marker cannot run here, or None."""
    if marker == "emulator":
        return emulator.lack()
    if marker == "mpi":
        return launch.lack()
    try:
        if marker == "compiler":
            libraries.nvrtc()
            return None if sass.find_nvdisasm() else "nvdisasm is missing; `make test` installs it"
        gpu = runtime.current_gpu()
    except libraries.CudaUnavailableError as error:
        return str(error)
    if marker == "hopper" and gpu.capability != (9, 0):
        return f"{gpu.name} is not SM90"
    if marker == "huge" and gpu.memory_bytes < 20 * 2**30:
        return f"{gpu.name} has too little memory"
    return None


def pytest_itemcollected(item):
    if "device" in getattr(item, "fixturenames", ()):
        item.add_marker(pytest.mark.device)


@pytest.hookimpl(trylast=True)  # after -k and -m, so that the sample is of the cases that were asked for
def pytest_collection_modifyitems(config, items):
    """Thins out the emulated cases of tests with the marker `sampled`."""
    sweeps = defaultdict(list)
    for item in items:
        if (marker := item.get_closest_marker("sampled")) and any(map(item.get_closest_marker, ("device", "emulator"))):
            sweeps[item.function, marker.args[0]].append(item)
    if sweeps and uses_emulator(config) and not config.getoption("--all-variants"):
        for (_, count), cases in sweeps.items():
            # A hash mixes the cases, where a stride could meet only one value of a parameter.
            for item in sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))[count:]:
                item.add_marker(pytest.mark.skip(OUTSIDE_SAMPLE))


def pytest_runtest_setup(item):
    needs = {marker.name for marker in item.iter_markers()}
    if "emulator" in needs and not uses_emulator(item.config):
        pytest.skip("a process that is to use a real GPU cannot use the emulator")
    if "device" in needs:
        needs.add("emulator" if uses_emulator(item.config) else "gpu")
    for marker, option in REQUIRED_BY.items():
        if marker in needs and (reason := lack(marker)):
            (pytest.fail if item.config.getoption(option) else pytest.skip)(reason)


def uses_emulator(config):
    return bool(lack("gpu")) and not config.getoption("--require-gpu")


@pytest.fixture(scope="session")
def device_is_emulated(pytestconfig):
    """Whether tests with the marker `device` run on the emulator."""
    return uses_emulator(pytestconfig)


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(ck=ck, np=np)
