"""`python -m cukern warmup`."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cukern as ck
from cukern._base import call_log
from cukern._cli.warmup import command, selection
from cukern._cuda import compiler, libraries, runtime, timing
from cukern._cuda.kernel import Kernel
from cukern._ops import sampling
from tests.emulator import dry_hopper
from tests.helpers import training

QUICK = [(kernel, kernel.variants[0]) for kernel in (timing.PREPARE, sampling.KERNEL)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def warm_up(folder, monkeypatch):
    """The command, on two small kernels."""
    monkeypatch.setattr(selection, "common", lambda arch: QUICK)
    return lambda *archs: command.run(list(archs), everything=False, jobs=2)


@pytest.mark.compiler
def test_it_fills_the_cache_that_calls_read_and_then_has_nothing_to_do(warm_up, monkeypatch, capsys):
    assert warm_up("sm_90", "90a") == 0
    heading, *_, bar, _ = capsys.readouterr().out.splitlines()
    assert heading.startswith("Compiling 2 of 2 kernels for sm_90a,")
    assert " 2/2 " in bar
    monkeypatch.delattr(compiler, "_compile")
    assert all(kernel.build(variant, "sm_90a").image for kernel, variant in QUICK)
    monkeypatch.setattr(command.disk_cache, "is_writable", lambda: False)
    assert warm_up("sm_90") == 0
    assert capsys.readouterr().out.startswith("All 2 kernels")


@pytest.mark.compiler
def test_an_unwritable_cache_is_an_error_before_any_compiling(warm_up, folder, capsys):
    folder.write_text("a file is in the way")
    assert warm_up("sm_80") == 1
    out, error = capsys.readouterr()
    assert not out
    assert all(word in error for word in (str(folder), "CUKERN_CACHE_DIR"))


@pytest.mark.compiler
@pytest.mark.parametrize("fault", ["write", "compile"])
def test_a_failure_in_a_worker_is_reported_and_ends_them_all(warm_up, folder, fault, monkeypatch, capsys):
    if fault == "write":  # as on a full disk, which only a write finds out
        folder.write_text("a file is in the way")
        monkeypatch.setattr(command.disk_cache, "is_writable", lambda: True)
    else:
        monkeypatch.setenv("CUKERN_NVRTC_OPTIONS", "--no-such-option")
    assert warm_up("sm_80") == 1
    assert ("cannot write" if fault == "write" else "--no-such-option") in capsys.readouterr().err
    assert not multiprocessing.active_children()


@pytest.mark.compiler
@pytest.mark.parametrize("arch", ["sm_75", "hopper", "sm_91"])
def test_an_unknown_architecture_gets_the_choices(warm_up, arch, capsys):
    assert warm_up(arch) == 1
    assert "sm_80, sm_86" in capsys.readouterr().err


def test_with_no_gpu_it_asks_for_an_architecture(warm_up, monkeypatch, capsys):
    def no_gpus():
        raise libraries.CudaUnavailableError("no driver")

    monkeypatch.setattr(runtime, "gpus", no_gpus)
    assert warm_up() == 1
    assert "--arch sm_90" in capsys.readouterr().err


@pytest.mark.compiler
@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_ctrl_c_ends_it_quietly(folder):
    # With the handler that Python has in a terminal; a shell's background job would inherit SIG_IGN.
    program = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "runpy.run_module('cukern', run_name='__main__')"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, "warmup", "--all", "--arch", "sm_80", "--jobs", "1"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUKERN_NVRTC_OPTIONS": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        assert process.stdout.readline().startswith("Compiling")
        assert any(re.search(r" [1-9]\d*/\d+ ", line) for line in process.stdout)  # the bar counts a kernel
        os.killpg(process.pid, signal.SIGINT)
        _, error = process.communicate(timeout=60)  # a worker that lived on would hold the pipes open
    assert (process.returncode, error) == (130, "Interrupted. What was compiled is kept.\n")
    assert 1 <= len(list(folder.iterdir())) < 50


def test_each_gpu_gets_the_kernels_that_it_can_run():
    everything = {(kernel, variant) for kernel in Kernel.declared for variant in kernel.variants}
    assert everything <= {each for arch in ("sm_80", "sm_86", "sm_90a", "sm_100a") for each in selection.declared(arch)}
    for arch, has, lacks in [
        ("sm_80", {"attention_mma", "adam", "check_values"}, {"attention_hopper", "gemm_hopper", "megakernel"}),
        ("sm_90a", {"attention_hopper", "gemm_hopper", "megakernel", "check_values"}, {"attention_mma"}),
        ("sm_120", {"attention_mma", "megakernel"}, {"attention_hopper"}),
    ]:
        names = {kernel.name for kernel, _ in selection.common(arch)}
        assert has <= names
        assert not lacks & names


@pytest.fixture(
    params=[
        pytest.param("gpu", marks=pytest.mark.gpu),
        *(pytest.param(name, marks=pytest.mark.emulator) for name in ("sm_90a", "sm_86")),
    ]
)
def any_cupy(request):
    """That of the real GPU, or that of a mock one, which chooses the same kernels and runs none."""
    if request.param == "gpu":
        yield request.getfixturevalue("cupy")
        return
    with dry_hopper.activate() as gpu, pytest.MonkeyPatch.context() as patch:
        if request.param != "sm_90a":
            patch.setattr(runtime, "target", lambda: request.param)
            patch.setattr(compiler, "build", lambda files, macros, _: gpu.cupy.cubin(files, macros))
        yield gpu.cupy


@pytest.mark.sampled(1)
@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("family", [training.gpt2, training.llama])
def test_attention_training_and_generation_launch_only_common_kernels(family, head_size, any_cupy, monkeypatch):
    @call_log.call("whatever is launched outside an operator", 0)
    def work():
        q = any_cupy.asarray(np.ones((2, 1024, 4, head_size), ck.bfloat16))
        ck.attention(q, q, q), ck.attention(q, q, q, causal=True)
        config = family(width=768, heads=768 // head_size, layers=1, context=1024, vocab=50257)
        model = ck.models.from_config(config, dtype=ck.bfloat16, device="cuda")
        ids = any_cupy.asarray(np.random.default_rng(0).integers(50257, size=(2, 4, 1024)))
        for deterministic in (False, True):
            training.make_step(model, training.adamw(model), deterministic=deterministic)(*ids)
        for engine in ("auto", "ops"):
            for temperature in (0.0, 1.0):
                model.generate(ids[0, 0, :100], 3, engine=engine, temperature=temperature)

    launched, load = set(), Kernel.load
    monkeypatch.setattr(Kernel, "load", lambda *arguments: launched.add(arguments[:2]) or load(*arguments))
    report = ck.explain(work)  # which launches step by step, and uses no earlier plan
    assert sum(len(call.launches) for call in report.calls) > 50
    assert len(launched) > 20
    missing = launched - set(selection.common(runtime.current_gpu().arch))
    assert not missing, "\n".join(f"{kernel.name}: {variant}" for kernel, variant in missing)
