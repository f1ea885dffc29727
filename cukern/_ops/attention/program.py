"""What an attention kernel is compiled with besides its tiles, and the inputs of that.

See blocks/attention_program.cuh.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from cukern._base import UINT64, compute_dtype
from cukern._cuda import Kernel
from cukern._dispatch import Array, placement
from cukern._expr.graph import Node
from cukern._ops import memory
from cukern._ops.attention import functor, lowering, scores
from cukern._ops.attention.functions import Function
from cukern._ops.attention.problem import Fields, Options, Problem


@dataclass(frozen=True)
class Features:
    """The field `program` of a variant. It holds no value of the user's, only structure."""

    score: Node | None = None
    mask: Node | None = None
    score_inputs: tuple[int, int] = 0, 0  # how many arrays and numbers; the mask's follow them
    mask_inputs: tuple[int, int] = 0, 0
    drops: bool = False
    sinks: bool = False
    paged: bool = False
    int8: bool = False
    uncapped: bool = False  # leaves out the softcap's code, which a plain variant keeps so that it serves more calls
    wanted: tuple[int, ...] = ()  # the score function's arrays to whose gradients the kernel adds
    repeatable: bool = False  # and whether it does so in fixed point

    @property
    def has_functions(self) -> bool:
        return self.score is not None or self.mask is not None

    @property
    def has_slope(self) -> bool:
        return self.score is not None and lowering.differentiate(self.score, ()).slope is not None

    @cached_property
    def choices(self) -> dict[str, int]:
        arrays, numbers = (max(a + b, 1) for a, b in zip(self.score_inputs, self.mask_inputs, strict=True))
        names = "has_functions", "drops", "sinks", "paged", "int8", "uncapped", "repeatable"
        switches = {name: getattr(self, name) for name in names}
        return {"arrays": arrays, "numbers": numbers} | {name: True for name, is_on in switches.items() if is_on}

    @cached_property
    def source(self) -> str:
        if not self.has_functions:
            return ""
        score, mask = ([f"using {name}Function = NoFunction;"] for name in ("Score", "Mask"))
        if self.score is not None:
            derivatives = lowering.differentiate(self.score, self.wanted)
            score = functor.write("ScoreFunction", self.score, functor.Origin(0, 0), derivatives)
        if self.mask is not None:
            mask = functor.write("MaskFunction", self.mask, functor.Origin(*self.score_inputs))
        return "\n".join([*score, *mask, ""])


PLAIN = Features()
PAGED = Features(paged=True, uncapped=True)  # those of a call whose only addition is a page table


class Variant(NamedTuple):
    """The variant of a kernel whose only compile-time choice is its features."""

    program: Features = PLAIN


class Call(Protocol):
    """A `Problem` or a `Decoding`."""

    @property
    def q(self) -> Array: ...
    @property
    def options(self) -> Options: ...
    @property
    def sinks(self) -> Array | None: ...
    @property
    def score_mod(self) -> Function | None: ...
    @property
    def mask_mod(self) -> Function | None: ...


def kernel(name: str, source: str, variants: Iterable[Any], **options: Any) -> Kernel:
    """A kernel in kernels/attention/ whose variants have a field `program`. Only the plain ones are declared."""
    path = f"kernels/attention/{source}"
    return Kernel(name, path, variants, open_ended=True, functor=lambda variant: variant.program.source, **options)


def of_forward(problem: Problem) -> Features:
    return features(problem, paged=problem.page_table is not None)


def of_backward(problem: Problem) -> Features:
    """The sinks are in the output and the LSE already."""
    return features(problem._replace(sinks=None))


def features(call: Call, *, paged: bool = False) -> Features:
    score, mask = call.score_mod, call.mask_mod
    found = Features(
        lowering.narrowed(score.program, call.q.dtype) if score else None,
        mask.program.outputs[0] if mask else None,
        _counts(score),
        _counts(mask),
        call.options.dropped > 0,
        call.sinks is not None,
        paged,
        call.options.int8,
    )
    return found if found == PLAIN or call.options.softcap else replace(found, uncapped=True)


def as_mask(function: Function, value: Node) -> tuple[Features, Fields]:
    """The features and inputs for a kernel that only evaluates `value`, a boolean over the function's inputs."""
    fields = _function_inputs(function) | dict.fromkeys(("dropout", "sinks", "gradients"))
    return Features(mask=value, mask_inputs=_counts(function)), fields


def inputs(call: Call, seed: Any = None) -> Fields:
    """The struct ProgramInputs. `captured_gradients` fills in its sums."""
    sinks = None
    if call.sinks is not None:
        values = scores.saturated(call.sinks, compute_dtype(call.q.dtype))
        sinks = {"data": values, "stride": values.strides[0]}
    functions = (each for each in (call.score_mod, call.mask_mod) if each)
    dropout = _dropout(call.options, seed) if call.options.dropped else None
    return _function_inputs(*functions) | {"dropout": dropout, "sinks": sinks, "gradients": None}


def _counts(function: Function | None) -> tuple[int, int]:
    return (len(function.arrays), len(function.numbers)) if function else (0, 0)


def _function_inputs(*functions: Function) -> Fields:
    arrays = [x for function in functions for x in function.arrays]
    return {
        "arrays": [{"data": x, "gradient_start": 0, "strides": x.strides, "sizes": x.shape} for x in arrays],
        "numbers": [x for function in functions for x in function.numbers],
    }


def _dropout(options: Options, seed: Any) -> Fields:
    is_array, is_high = placement.is_array(seed), options.dropped >= 128
    return {
        "seed_at": (seed if seed.itemsize == 8 else memory.in_dtype(seed, UINT64)) if is_array else None,
        "seed": None if is_array else seed,
        "scale": options.kept_scale,
        "addend": (128 + 128 * is_high - options.dropped) * 0x01010101,
        "is_low": 0 if is_high else 2**32 - 1,
    }
