"""Declared variants, compiled to machine code and inspected: a sample, or with --all-variants all. Needs no GPU."""

import pkgutil
import re

import pytest

import cukern as ck
from cukern._cuda import compiler, sources
from cukern._cuda.kernel import Kernel, macros
from cukern._ops.attention.hopper import backward, forward
from cukern._ops.attention.mma import launch as mma
from cukern._ops.gemm import hopper as gemm
from cukern._vm import cuda as vm
from tests.helpers import sass

for module in pkgutil.iter_modules(ck.__path__):
    if module.name in ck.__all__:
        getattr(ck, module.name)  # a lazy module declares its kernels as it loads
KERNELS = Kernel.declared
HOPPER, OTHER_ARCHS = "sm_90a", ("sm_80", "sm_100a", "sm_120a")
MMA = mma.FORWARD, mma.BACKWARD


def builds(everything):
    """The sample has each kernel's last variant for Hopper, and its first for one other architecture."""
    for i, kernel in enumerate(KERNELS):
        # Only the mma.sync attention has other tiles for sm_86 than for sm_80.
        archs = *OTHER_ARCHS, *(("sm_86", "sm_89") if kernel in MMA else ())
        others = [arch for arch in archs if kernel.variants_for(arch)]
        if everything:
            yield from ((kernel, each, arch) for arch in (HOPPER, *others) for each in kernel.variants_for(arch))
            continue
        yield kernel, kernel.variants_for(HOPPER)[-1], HOPPER
        if others:
            arch = others[-1 if kernel is vm.KERNEL else i % len(others)]
            yield kernel, kernel.variants_for(arch)[0], arch


def pytest_generate_tests(metafunc):
    if "arch" in metafunc.fixturenames:
        chosen = list(builds(metafunc.config.getoption("--all-variants")))
        ids = ["-".join(map(str, (kernel.name, *macros(variant).values(), arch))) for kernel, variant, arch in chosen]
        metafunc.parametrize(("kernel", "variant", "arch"), chosen, ids=ids)


def test_every_source_file_belongs_to_a_declared_kernel():
    used = {name for kernel in KERNELS for name in sources.read_with_headers(kernel.source)}
    assert used == {path.relative_to(sources.ROOT).as_posix() for path in sources.ROOT.rglob("*.cu*")}


def test_no_branch_of_a_conditional_is_a_braced_list():
    """In `c ? T{x} : y`, NVRTC 13.0 leaves the other members of T undefined. g++ does not, so the emulator is blind."""
    for path in sources.ROOT.rglob("*.cu*"):
        assert not re.search(r"[?\s][?:]\s+[\w:<>]+\{[^}]", path.read_text()), path


@pytest.mark.compiler
def test_compiles_cleanly(kernel, variant, arch):
    cubin = kernel.build(variant, arch)
    assert cubin.registers > 0
    # Launch bounds have not been tuned for Blackwell, where some of the small kernels spill a little.
    spill_limit = 400 if compiler.arch_number(arch) >= 100 and kernel not in (vm.KERNEL, *MMA) else 0
    assert cubin.spilled_bytes <= spill_limit
    # The library's sine and cosine keep a small array for huge arguments.
    stack_limit = spill_limit + (40 if kernel.name == "map_elements" else 0)
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", cubin.log))) <= stack_limit
    # ptxas reports serialised wgmma and ignored setmaxnreg as mere notes, C7508 to C7520.
    assert not re.search(r"warning|C75\d\d|serialized", cubin.log), cubin.log
    if kernel is vm.KERNEL:
        code = sass.disassemble(cubin.image)
        assert "UBLKCP" in code
        assert "CALL.ABS" not in code, "a call into the driver reserves a stack for every thread of the GPU"
    if kernel in MMA:
        code = sass.disassemble(cubin.image)
        assert "LDGSTS" in code
        assert ("HMMA.1688.F32.TF32" if variant.element == "float32" else "HMMA.16816.F32") in code
    if kernel in (forward.KERNEL, backward.KERNEL, gemm.KERNEL):
        code = sass.disassemble(cubin.image)
        for instruction in ("HGMMA", "UTMALDG", "USETMAXREG"):
            assert instruction in code
        # The exponentials must run while a product does. Given the chance, ptxas moves the wait for it ahead of them.
        overlaps = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
        if kernel is forward.KERNEL:
            assert "UTMASTG" in code
            assert ("MULTICAST" in code) == variant.can_pair
            assert any(stretch.count("MUFU.EX2") >= variant.block_n // 2 for stretch in overlaps)
        elif kernel is gemm.KERNEL:
            assert all(instruction in code for instruction in ("MULTICAST", "DEPBAR.LE gsb0, 0x1"))
            assert ("UTMASTG" in code) == (variant.epilogue != "Accumulate")
        else:
            assert ("UBLKRED" in code) == (variant.dq and variant.dk)
