"""Declared variants, compiled to machine code and inspected: a sample, or with --all-variants all. Needs no GPU."""

import pkgutil
import re

import pytest

import cukern as ck
from cukern._cuda import compiler, runtime, sources
from cukern._cuda.kernel import Kernel, macros
from cukern._ops.attention.hopper import backward, forward
from cukern._ops.attention.mma import launch as mma
from cukern._ops.gemm import hopper as gemm
from cukern._vm import cuda as vm
from tests.emulator import dry_hopper, fake_cupy
from tests.helpers import sass
from tests.helpers.support import BF16, skip_outside_sample
from tests.ops.attention import formulas

for module in pkgutil.iter_modules(ck.__path__):
    if module.name in ck.__all__:
        getattr(ck, module.name)  # a lazy module declares its kernels as it loads
KERNELS = Kernel.declared
HOPPER, OTHER_ARCHS = "sm_90a", ("sm_80", "sm_100a", "sm_120a")
MMA = mma.FORWARD, mma.BACKWARD


def builds(everything):
    """The sample has each kernel's last variant for Hopper, and for half of the kernels the first for another GPU."""
    for i, kernel in enumerate(KERNELS):
        # Only the mma.sync attention has other tiles for sm_86 than for sm_80.
        archs = *OTHER_ARCHS, *(("sm_86", "sm_89") if kernel in MMA else ())
        others = [arch for arch in archs if kernel.variants_for(arch)]
        if everything:
            yield from ((kernel, each, arch) for arch in (HOPPER, *others) for each in kernel.variants_for(arch))
            continue
        yield kernel, kernel.variants_for(HOPPER)[-1], HOPPER
        if others and (i % 2 == 0 or kernel in (vm.KERNEL, *MMA)):
            arch = others[-1 if kernel is vm.KERNEL else i // 2 % len(others)]
            yield kernel, kernel.variants_for(arch)[0], arch


def pytest_generate_tests(metafunc):
    if "kernel" in metafunc.fixturenames:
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
        is_fp8 = kernel is gemm.KERNEL and variant.scaling != "none"
        for instruction in ("QGMMA" if is_fp8 else "HGMMA", "UTMALDG"):
            assert instruction in code
        assert ("USETMAXREG" in code) == (kernel is not gemm.KERNEL or variant.block_m > 64)
        # The exponentials must run while a product does. Given the chance, ptxas moves the wait for it ahead of them.
        overlaps = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
        if kernel is forward.KERNEL:
            assert "UTMASTG" in code
            assert ("MULTICAST" in code) == variant.can_pair
            assert any(stretch.count("MUFU.EX2") >= variant.block_n // 2 for stretch in overlaps)
        elif kernel is gemm.KERNEL:
            assert ("STAS" if variant.cluster_splits_k else "MULTICAST") in code
            assert ("UBLKCP" if is_fp8 else "gsb0, 0x1") in code
            assert ("UTMASTG" in code) == (variant.epilogue != "Accumulate")
        else:
            assert ("UBLKRED" in code) == (variant.dq and variant.dk)


@pytest.mark.compiler
@pytest.mark.parametrize(
    "held", [x for x in backward.KERNEL.variants if x.qk_held or x.vo_held], ids=lambda x: "-".join(map(str, x[:-1]))
)
def test_nothing_overwrites_the_rows_that_the_backward_pass_holds(request, held):
    """ptxas has reused such registers within the loop. See keep_alive in hopper/backward/held_rows.cuh."""
    skip_outside_sample(request, (held.element, held.dim) == ("bfloat16", 128))
    code = sass.disassemble(backward.KERNEL.build(held, HOPPER).image)
    loop = code[code.rindex("LDSM") : code.rindex("HGMMA")].partition("\n")[2]
    loaded = {int(first) + i for first in re.findall(r"LDSM\S* R(\d+)", code) for i in range(4)}
    assert len(loaded) == (held.qk_held + held.vo_held) // 4
    assert not loaded & set(map(int, re.findall(r"\*/\s+(?:@\S+ )?[A-Z]\S* R(\d+)", loop)))


@pytest.mark.compiler
@pytest.mark.parametrize(("a", "b"), [("E4M3", "E5M2"), ("E5M2", "E4M3"), ("E5M2", "E5M2")])
def test_the_fp8_gemm_compiles_in_its_other_formats(request, a, b):
    skip_outside_sample(request, a == "E4M3")
    variant = gemm.variant("bfloat16", 256, "StoreTotals", scaling="by_blocks")
    cubin = gemm.KERNEL.build(variant._replace(a_is_e5m2=a == "E5M2", b_is_e5m2=b == "E5M2"), HOPPER)
    assert not cubin.spilled_bytes
    assert not re.search(r"warning|C75\d\d|serialized", cubin.log), cubin.log
    assert set(re.findall(r"QGMMA\S+", sass.disassemble(cubin.image))) == {f"QGMMA.64x128x32.F32.{a}.{b}"}


# Ordinary uses of attention's options, and the architectures and head sizes at which each is in the sample.
GENERATED = {
    "alibi": [],
    "capped": [],
    "temperature": [],
    "decay": [],
    "t5": [(HOPPER, 64)],
    "documents": [("sm_86", 128)],
    "neighbourhood": [],
    "block_mask": [],
    "dropout": [(HOPPER, 64), ("sm_86", 64)],
    "sinks": [],
    "pages": [(HOPPER, 128), ("sm_80", 128)],
}


def call_attention(cupy, use, head_size):
    """Both passes, where only T5's table is learnt. Pages are for serving, so they get only the forward pass."""
    q, shape = cupy.empty((2, 512, 4, head_size), BF16), (2, 4, 512, 512)
    if use == "pages":
        pool = q.reshape(-1, 16, 4, head_size)
        return ck.attention(q, pool, pool, page_table=cupy.empty((2, 32), "int32"), causal=True)

    def attend(q, learnt):
        if use in ("dropout", "sinks"):
            return ck.attention(q, q, q, **({"sinks": learnt[0]} if use == "sinks" else {"dropout": 0.1, "seed": 0}))
        if use == "block_mask":
            return ck.attention(q, q, q, mask=ck.block_mask(lambda b, h, i, j: j <= i, shape, device="cuda"))
        formula = getattr(formulas, use)(0, shape, BF16)
        arrays = {name: x if isinstance(x, int) else cupy.asarray(x) for name, x in formula.arrays.items()}
        function = formula.write(ck, **arrays | ({"table": learnt} if use == "t5" else {}))
        return ck.attention(q, q, q, **{"score_mod" if formula.learnt else "mask": function})

    return ck.vjp(attend, q, cupy.empty((31, 4), BF16))[1](q)


def launched_by(use, head_size, arch):
    """The attention kernels and variants that a GPU of this architecture would be given."""
    launched, load, number = {}, Kernel.load, compiler.arch_number(arch)
    facts = {"major": number // 10, "minor": number % 10, "sharedMemPerBlockOptin": runtime.shared_bytes_of(number)}

    def noting(kernel, variant, gpu):
        launched[kernel, variant] = None
        return load(kernel, variant, gpu)

    with dry_hopper.activate() as gpu, pytest.MonkeyPatch.context() as patch, ck.checks(False):
        patch.setattr(fake_cupy, "PROPERTIES", fake_cupy.PROPERTIES | facts)
        patch.setattr(fake_cupy, "ARCH", arch)
        patch.setattr(Kernel, "load", noting)
        call_attention(gpu.cupy, use, head_size)
    return [(kernel, variant) for kernel, variant in launched if "attention" in kernel.name]


@pytest.mark.compiler
@pytest.mark.emulator
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("arch", [HOPPER, "sm_80", "sm_86"])
@pytest.mark.parametrize("use", GENERATED)
def test_generated_attention_compiles_cleanly(request, use, arch, head_size):
    skip_outside_sample(request, (arch, head_size) in GENERATED[use])
    launched = launched_by(use, head_size, arch)
    passes = (forward.KERNEL, backward.KERNEL) if arch == HOPPER else MMA
    assert set(passes[: 1 if use == "pages" else 2]) <= {kernel for kernel, _ in launched}
    cubins = [(kernel.name, kernel.build(variant, arch)) for kernel, variant in launched]
    spills = [f"{name} spills {cubin.spilled_bytes} bytes" for name, cubin in cubins if cubin.spilled_bytes]
    assert not spills, ", ".join(spills)
    for _, cubin in cubins:
        assert not re.search(r"warning|C75\d\d|serialized|[1-9]\d* bytes stack frame", cubin.log), cubin.log
