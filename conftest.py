"""What the tests and the examples in docstrings share: options, skips and hypothesis settings."""

import functools

import hypothesis
import numpy as np
import pytest

import cukern as ck
from cukern._cuda import libraries, runtime
from tests import sass


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, tests that lack their GPU")
    parser.addoption("--require-compiler", action="store_true", help="fail, not skip, without NVRTC or cuobjdump")
    parser.addoption("--examples", type=int, default=100, help="hypothesis examples for each property")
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
    try:
        if marker == "compiler":
            libraries.nvrtc()
            return None if sass.find_tools() else "cuobjdump or nvdisasm is missing; `make test` installs them"
        gpu = runtime.current_gpu()
    except libraries.CudaUnavailableError as error:
        return str(error)
    if marker == "hopper" and gpu.capability != (9, 0):
        return f"{gpu.name} is not SM90"
    if marker == "huge" and gpu.memory_bytes < 20 * 2**30:
        return f"{gpu.name} has too little memory"
    return None


def pytest_runtest_setup(item):
    for marker in ("gpu", "hopper", "huge", "compiler"):
        if item.get_closest_marker(marker) and (reason := lack(marker)):
            required = item.config.getoption("--require-compiler" if marker == "compiler" else "--require-gpu")
            (pytest.fail if required else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace):
    doctest_namespace.update(ck=ck, np=np)
