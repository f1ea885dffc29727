"""Which variants to compile. tests/cli/test_warmup.py checks that the common ones cover what real calls launch."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cukern import models, vm  # noqa: F401 (they load lazily, and declare their kernels as they load)
from cukern._base import FLOAT32, DType, ml_dtypes
from cukern._cuda import compiler, layout, runtime
from cukern._cuda.kernel import Kernel, Variant
from cukern._cuda.layout import Layout
from cukern._ops.attention.hopper import forward as hopper_attention
from cukern._ops.attention.mma import launch as mma_attention
from cukern._ops.attention.program import PAGED
from cukern._ops.elementwise import cuda as elementwise
from cukern._ops.elementwise import programs
from cukern._ops.gemm import hopper as gemm

Choice = tuple[Kernel, Variant]

# A variant is common if, for each of these fields that it has, its value is one of those listed.
_COMMON: dict[str, tuple[Any, ...]] = {
    "element": ("bfloat16",),
    "real": ("float", "float32"),
    **dict.fromkeys(("dim", "qk_dim", "v_dim", "head_size"), (64, 128)),
    "masked": (False,),
    "scaling": ("none",),
    "grouping": ("none",),
    "stages_bias": (False,),
    "value": ("", "float16", "float32", "float64", "int32", "int64"),
    "inputs": (1, 2, 3),
    "state": ("Sum", "Argmax"),
}
# Whatever a model's dtype, its losses and partial sums are float32, and its gradient norm float64.
_WIDE_REDUCTIONS = ("Sum", "float32"), ("Sum", "float64")
_ALSO_COMMON: dict[str, tuple[Any, ...]] = {
    "reduce_rows": _WIDE_REDUCTIONS,
    "reduce_columns": _WIDE_REDUCTIONS,
    "gemm_hopper": tuple(
        each for each in gemm.KERNEL.variants if each.element == "bfloat16" and "Swiglu" in each.epilogue
    ),
    "total_loss": (("float32",),),
}
_UNCOMMON_SOURCES = (
    "kernels/dist/",
    "kernels/experts/",
    "kernels/quantize/",
    "kernels/scan/",
    "kernels/sort/",
    "kernels/optim/sgd",
    "kernels/optim/muon",
    "kernels/optim/newton_schulz",
    "kernels/rows/softmax",
    "kernels/rows/fused",
    "kernels/attention/check_indices",
    "kernels/attention/decode/latent/",
    "kernels/attention/int8/",
    "kernels/attention/portable/",
    "kernels/attention/tiled/block_mask",
    "kernels/attention/tiled/backward/scale_delta",
    "kernels/attention/tiled/pack_mask",
)


def declared(arch: str) -> list[Choice]:
    """Every declared variant that runs on `arch`, and the common builds that are not declared."""
    listed = [(kernel, variant) for kernel in Kernel.declared for variant in kernel.variants_for(arch)]
    return [*listed, *_prefill(arch), *dict.fromkeys(_specialised())]


def common(arch: str) -> list[Choice]:
    """What attention, training and generation launch in bfloat16, with heads of 64 or 128."""
    return [(kernel, variant) for kernel, variant in declared(arch) if _is_common(kernel, variant)]


def _is_common(kernel: Kernel, variant: Variant) -> bool:
    if kernel.source.startswith(_UNCOMMON_SOURCES):
        return False
    is_usual = all(value in _COMMON.get(name, (value,)) for name, value in variant._asdict().items())
    return is_usual or variant in _ALSO_COMMON.get(kernel.name, ())


def _prefill(arch: str) -> Iterator[Choice]:
    """Generation's prompts attend over pages, for which attention has builds of its own."""
    number = compiler.arch_number(arch)
    for head_size in _COMMON["head_size"]:
        if number == 90:
            yield hopper_attention.KERNEL, hopper_attention.variant_for("bfloat16", head_size, head_size, PAGED)
        else:
            room = runtime.shared_bytes_of(number)
            yield mma_attention.FORWARD, mma_attention.variant_for("forward", "bfloat16", head_size, PAGED, room)


def _specialised() -> Iterator[Choice]:
    """Large elementwise calls get a build for their op, dtypes and kind of layout, whatever their sizes."""
    for op, result, inputs in _large_calls():
        call = elementwise.Call(op, result.shape, (inputs[0] or result).dtype, result.dtype)
        yield elementwise.KERNEL, elementwise.configure(call, [result, *inputs])[0]
    x = _array(half := np.dtype(ml_dtypes().bfloat16), 8, 1024, 1024)
    of_gelu = elementwise.Call("gelu_tanh", x.shape, half, half, by=0)
    yield elementwise.KERNEL, elementwise.configure(of_gelu, [x] * 3)[0]
    of_swiglu, _ = programs.of_gradients("swiglu", half, (0, 1))
    yield elementwise.KERNEL, elementwise.configure_fused(of_swiglu, x.shape, [x] * 5)[0]


def _array(dtype: DType, *shape: int) -> Layout:
    return Layout(dtype, shape, layout.contiguous_strides(shape, dtype.itemsize), 0)


def _large_calls() -> list[tuple[str, Layout, list[Layout | None]]]:
    """Those of the models, as the op, its result and its inputs. None is a scalar."""
    half = np.dtype(ml_dtypes().bfloat16)
    x, wide = _array(half, 8, 1024, 1024), _array(FLOAT32, 8, 1024, 1024)
    return [
        # New arrays, and the optimizer's state
        ("cast", x, [None]),
        ("cast", wide, [None]),
        ("cast", x, [wide]),
        ("cast", wide, [x]),
        ("move", x, [x]),
        ("move", wide, [wide]),
        ("move", x, [_array(half)]),
        # The megakernel's transposed copies of GPT-2's weights
        ("move", _array(half, 3072, 768), [Layout(half, (3072, 768), (2, 2 * 3072), 0)]),
        # A bias, after cuBLAS's GEMM
        ("add", x, [wide, _array(half, 1024)]),
        # cuBLAS's logits for an odd number of classes, into padded rows
        ("move", Layout(half, (1024, 50257), (2 * 50264, 2), 0), [_array(half, 1024, 50257)]),
        # Residuals, positions, and sums of gradients
        ("add", x, [x, x]),
        ("add", x, [x, _array(half, 1024, 1024)]),
        # The loss's gradients, times the one that reaches it
        ("multiply", x, [wide, _array(FLOAT32)]),
        # Activations
        ("gelu_tanh", x, [x]),
        ("swiglu", x, [x, x]),
    ]
