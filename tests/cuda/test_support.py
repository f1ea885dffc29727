"""A GPU or a compiler that cukern cannot use well is named, with the remedy; and CUKERN_TARGET."""

import os
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cukern as ck
from cukern._cli import demo
from cukern._cli.warmup import command
from cukern._cuda import compiler, libraries, runtime, support, timing
from cukern._cuda.libraries import CudaUnavailableError
from cukern._ops.gemm import hopper as gemm
from tests import emulator
from tests.emulator import fake_driver

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 9}


@pytest.fixture
def machine(monkeypatch):
    """Sets what the libraries report."""

    def set_up(capability, nvrtc=(13, 0), driver=(13, 0), target=""):
        facts = {"name": b"Card", "major": capability[0], "minor": capability[1], "sharedMemPerBlockOptin": 227 * 1024}
        facts |= dict.fromkeys(("multiProcessorCount", "l2CacheSize", "totalGlobalMem"), 1)
        cuda = SimpleNamespace(getDevice=lambda: 0, getDeviceCount=lambda: 1, getDeviceProperties=lambda _: facts)
        cupy = SimpleNamespace(__version__="14", cuda=SimpleNamespace(runtime=cuda))
        monkeypatch.setattr(libraries, "cupy", lambda: cupy)
        monkeypatch.setattr(libraries, "driver_version", lambda: driver)
        monkeypatch.setattr(compiler, "release", lambda: nvrtc)
        monkeypatch.setattr(compiler, "version", lambda: "{}.{}".format(*nvrtc))
        monkeypatch.setattr(compiler, "architectures", lambda: [75, 80, 86, 89, 90] + [100, 120] * (nvrtc >= (12, 8)))
        monkeypatch.setenv("CUKERN_TARGET", target)
        for name in ("gpu", "target"):
            monkeypatch.setattr(runtime, name, cache(getattr(runtime, name).__wrapped__))

    return set_up


def info(capsys):
    ck.show_config()
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ({"capability": (7, 5)}, "Card is sm_75. Use a newer GPU, or NumPy arrays"),
        ({"capability": (12, 0), "nvrtc": (12, 6)}, "for sm_120a. Upgrade it: pip install -U nvidia-cuda-nvrtc-cu12"),
        ({"capability": (9, 0), "driver": (12, 8)}, "Update the driver, or install cukern with its cuda12 extra"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_named_and_defaults_take_the_cpu(machine, capsys, facts, message):
    machine(**facts)
    assert message in info(capsys)
    with pytest.raises(CudaUnavailableError, match=message):
        timing.PREPARE.load(timing.PREPARE.variants[0], runtime.current_gpu())
    with pytest.warns(RuntimeWarning, match=f"running on the CPU, because .*{message}") as caught:
        model = ck.models.from_config(SIZES, dtype="float32", device=None)
    assert caught[0].filename == __file__
    assert isinstance(model([1]), np.ndarray)
    assert demo.run() == 0
    assert message in capsys.readouterr().out
    assert command.run(None, everything=False, jobs=1) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capability", "nvrtc", "fault"),
    [
        ((8, 0), (12, 1), "cannot compile many"),
        ((9, 0), (12, 4), "serialises wgmma"),
        ((9, 0), (12, 8), "serialises wgmma"),
        ((8, 6), (12, 4), None),
        ((9, 0), (12, 9), None),
    ],
)
def test_an_old_compiler_gives_one_warning(machine, capsys, capability, nvrtc, fault):
    machine(capability, nvrtc)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            support.check(runtime.current_gpu())
    shown = info(capsys)
    assert len(caught) == ("problems" in shown) == bool(fault)
    for each in caught:
        assert all(words in str(each.message) for words in (fault, "12.9 or later: pip install"))
        assert str(each.message) in shown


@pytest.mark.compiler
def test_a_failure_of_an_old_compiler_names_the_version_needed(monkeypatch):
    monkeypatch.setattr(compiler, "release", lambda: (12, 1))
    # The real function would remember 12.1, and later builds would share the disk cache with other compilers.
    monkeypatch.setattr(compiler, "version", lambda: "12.1")
    with pytest.raises(RuntimeError, match=r"(?s)nonsense.*Upgrade it to 12\.9"):
        compiler.build({"main.cu": "nonsense"}, {}, "sm_80")


@pytest.mark.parametrize(("target", "shared_kib"), [("sm_80", 163), ("sm_86", 99), ("sm_89", 99)])
def test_a_target_gives_a_newer_gpu_the_limits_of_an_older_one(machine, capsys, target, shared_kib):
    machine((9, 0), target=target)
    gpu = runtime.current_gpu()
    assert (gpu.arch, gpu.shared_bytes, gpu.has_clusters) == (target, shared_kib * 1024, False)
    assert gpu.build_arch == f"compute_{target[3:]}"
    assert f"CUKERN_TARGET {target}" in info(capsys)


def test_a_gpus_own_architecture_as_the_target_changes_nothing(machine):
    machine((8, 6), target="sm_86")
    assert (runtime.current_gpu().name, runtime.current_gpu().build_arch) == ("Card", "sm_86")


@pytest.mark.parametrize(
    ("target", "message"), [("86", "one of sm_80, sm_86, sm_89"), ("sm_90", "one of"), ("sm_89", "but Card is sm_86")]
)
def test_a_bad_target_is_refused(machine, capsys, target, message):
    machine((8, 6), target=target)
    assert message in info(capsys)
    with pytest.raises(ValueError, match=message):
        ck.models.from_config(SIZES, dtype="float32", device=None)


@pytest.mark.compiler
def test_a_target_is_built_as_ptx_with_the_figures_of_its_machine_code():
    ptx, cubin = (timing.PREPARE.build(timing.PREPARE.variants[0], arch) for arch in ("compute_86", "sm_86"))
    assert b".target sm_86" in ptx.image
    assert cubin.image.startswith(b"\x7fELF")
    assert ptx.registers == cubin.registers > 0


@pytest.mark.hopper
def test_the_demo_under_a_target_runs_the_mma_kernel():
    output = subprocess.check_output(
        [sys.executable, "-m", "cukern", "demo"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUKERN_TARGET": "sm_86"},
        text=True,
    )
    assert all(words in output for words in ("attention_mma", "within bfloat16's", "under CUKERN_TARGET=sm_86"))


@pytest.mark.emulator
@pytest.mark.parametrize("largest", [1, 3])
def test_clusters_are_no_larger_than_the_driver_allows(emulated_cupy, monkeypatch, largest):
    """As on a MIG slice."""
    x = np.random.default_rng(0).standard_normal((1, 2**16), np.float32)
    q, k = np.zeros((1, 1, 1, 64), np.float16), x.reshape(1, -1, 1, 64).astype(np.float16)

    def clusters():
        with emulator.multiprocessors(16):
            rows, cache = emulated_cupy.asarray(x), emulated_cupy.asarray(k)
            report = ck.explain(lambda: (ck.softmax(rows), ck.attention_decode(emulated_cupy.asarray(q), cache, cache)))
        ck.testing.assert_close(report.result[0], np.exp(np.float64(x)) / np.exp(np.float64(x)).sum())
        ck.testing.assert_close(report.result[1], np.float64(k).mean(1, keepdims=True))
        return [call.launches[0].cluster for call in report.calls]

    assert clusters() == [8, 8]
    monkeypatch.setattr(fake_driver, "largest_cluster", largest)
    assert max(clusters()) <= largest


@pytest.mark.compiler
def test_the_installed_compiler_is_warned_of_only_if_it_serialises_wgmma():
    log = gemm.KERNEL.build(gemm.variant("float16", 256), "sm_90a").log
    assert ("serialized" in log) == bool(compiler.drawback("sm_90a"))
