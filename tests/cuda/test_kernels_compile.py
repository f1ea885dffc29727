"""Every declared variant, compiled to machine code and inspected. Needs no GPU."""

import re

import pytest

from cukern._cuda import compiler, sources, timing
from cukern._cuda.kernel import macros
from cukern._cuda.structs import Struct
from cukern._ops.attention import hopper, portable
from tests import sass

ARCHES = {hopper.KERNEL: ["sm_90a"], portable.KERNEL: ["sm_80", "sm_90a"], timing.PREPARE: ["sm_80", "sm_90a"]}
BUILDS = [
    pytest.param(kernel, variant, arch, id="-".join(map(str, (kernel.name, *variant, arch))))
    for kernel, arches in ARCHES.items()
    for variant in kernel.variants
    for arch in arches
]


def test_every_source_file_belongs_to_a_kernel_listed_here():
    used = {name for kernel in ARCHES for name in sources.read_with_headers(kernel.source)}
    assert used == {path.relative_to(sources.ROOT).as_posix() for path in sources.ROOT.rglob("*.cu*")}


@pytest.mark.compiler
@pytest.mark.parametrize(("kernel", "variant", "arch"), BUILDS)
def test_compiles_cleanly(kernel, variant, arch):
    cubin = kernel.build(variant, arch)
    assert cubin.registers > 0
    assert cubin.spilled_bytes == 0
    assert " 0 bytes stack frame" in cubin.log
    # ptxas reports serialised wgmma and ignored setmaxnreg as mere notes, C7508 to C7520.
    assert not re.search(r"warning|C75\d\d|serialized", cubin.log), cubin.log
    if kernel is hopper.KERNEL:
        code = sass.disassemble(cubin.image)
        for instruction in ("HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG"):
            assert instruction in code
        assert ("MULTICAST" in code) == variant.can_pair
        # The softmax must run while P V does. Given the chance, ptxas moves the wait for P V ahead of it.
        overlaps = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
        assert any(stretch.count("MUFU.EX2") >= variant.block_keys // 2 for stretch in overlaps)


def layout_conditions(struct, c_type):
    yield f"sizeof({c_type}) == {struct.size}"
    for name, kind in struct.fields.items():
        member = f"decltype({c_type}::{name})"
        yield f"offsetof({c_type}, {name}) == {struct.offsets[name]}"
        if isinstance(kind, Struct):
            yield from layout_conditions(kind, member)
        elif kind.c_name:
            yield f"ck::is_same<{member}, {kind.c_name}>"


def build_with_layout(kernel, struct):
    files = sources.read_with_headers(kernel.source)
    files[kernel.source] += "#define offsetof(type, member) ((ck::u64)__INTADDR__(&((type*)0)->member))\n"
    files[kernel.source] += "".join(f"static_assert({each});\n" for each in layout_conditions(struct, "Params"))
    return compiler.build(files, macros(kernel.variants[0]), "sm_90a")


@pytest.mark.compiler
@pytest.mark.parametrize("kernel", ARCHES, ids=lambda kernel: kernel.name)
def test_python_packs_the_struct_that_cuda_declares(kernel):
    assert build_with_layout(kernel, kernel.params).image


@pytest.mark.compiler
def test_swapped_fields_would_be_caught():
    swapped = Struct(**dict(reversed(timing.PREPARE.params.fields.items())))
    with pytest.raises(RuntimeError, match="static assertion failed"):
        build_with_layout(timing.PREPARE, swapped)
