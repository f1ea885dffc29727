"""The training operators beside torch, eager and compiled, in one process. Prints the tables of docs/performance.md.

python -m benchmarks.operators          # the grid: bfloat16, 8192 columns
python -m benchmarks.operators narrow   # 768 columns
python -m benchmarks.operators float32
python -m benchmarks.operators others   # the operators that the grid leaves out
python -m benchmarks.operators optimizers  # SGD and Muon, in milliseconds

Needs a GPU with 40 GiB, and torch with CUDA.
"""

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import cupy
import torch
from torch.nn import functional

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.tables import Table
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer

Calls = dict[str, Callable[[], Any]]


class Case(NamedTuple):
    """`inputs` has a letter for each input.

    x: the whole shape. r: one row. t: a column's index for each row. i: a row's index for each. a: rope's table.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    inputs: str
    passes: int  # the fewest reads and writes of the whole shape
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    backward: bool = False

    @property
    def bytes(self) -> int:
        return int(self.passes * math.prod(self.shape) * getattr(torch, self.dtype).itemsize)

    def title(self, usual_shape: tuple[int, ...]) -> str:
        if self is ADAMW:
            return f"{self.name}, 2^{math.log2(self.shape[0]):.0f} {self.dtype}"
        return self.name if self.shape == usual_shape else f"{self.name}, {self.shape}"


def torch_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


def torch_rms_norm(x: Any, weight: Any) -> Any:
    return functional.rms_norm(x, x.shape[-1:], weight, 1e-6)


def torch_rope(x: Any, table: Any) -> Any:
    (a, b), (cos, sin) = x.chunk(2, -1), table
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


gelu, torch_gelu = functools.partial(ck.gelu, approximate=True), functools.partial(functional.gelu, approximate="tanh")


def by_width(shape: tuple[int, int], dtype: str) -> list[Case]:
    rows: list[tuple[Any, ...]] = [
        ("add", "xx", 3, ck.add, torch.add),
        ("bias add", "xr", 2, ck.add, torch.add),
        ("tanh GELU", "x", 2, gelu, torch_gelu),
        ("sum of each row", "x", 1, lambda x: ck.sum(x, 1), lambda x: x.sum(1)),
        ("sum of each column", "x", 1, lambda x: ck.sum(x, 0), lambda x: x.sum(0)),
        ("transposed copy", "x", 2, lambda x: ck.ascontiguousarray(x.T), lambda x: x.T.contiguous()),
        ("concatenate", "xx", 4, lambda *xs: ck.concatenate(xs, 1), lambda *xs: torch.cat(xs, 1)),
        ("softmax", "x", 2, ck.softmax, lambda x: x.softmax(-1)),
        ("layer norm", "xrr", 2, ck.layer_norm, torch_layer_norm),
        ("layer norm backward", "xrr", 3, ck.layer_norm, torch_layer_norm, True),
    ]
    return [Case(name, shape, dtype, *rest) for name, *rest in rows]


def long_rows(dtype: str) -> list[Case]:
    return [
        Case("softmax", (2048, 131072), dtype, "x", 2, ck.softmax, lambda x: x.softmax(-1)),
        Case("cross entropy", (8192, 50257), dtype, "xt", 1, ck.cross_entropy, functional.cross_entropy),
        Case("cross entropy backward", (8192, 50257), dtype, "xt", 2, ck.cross_entropy, functional.cross_entropy, True),
    ]


def others(shape: tuple[int, int], dtype: str) -> list[Case]:
    rows: list[tuple[Any, ...]] = [
        ("add, unaligned", "xx", 3, lambda x, y: ck.add(x[:, 1:], y[:, :-1]), lambda x, y: x[:, 1:] + y[:, :-1]),
        ("cast to float32", "x", 3, lambda x: ck.astype(x, "float32"), lambda x: x.float()),
        ("tril", "x", 2, lambda x: ck.tril(x, 4096), lambda x: x.tril(4096)),
        ("tanh GELU backward", "x", 3, gelu, torch_gelu, True),
        ("swiglu", "xx", 3, ck.swiglu, lambda gate, up: functional.silu(gate) * up),
        ("sum of all", "x", 1, ck.sum, torch.sum),
        ("argmax of each row", "x", 1, lambda x: ck.argmax(x, 1), lambda x: x.argmax(1)),
        ("logsumexp of each row", "x", 1, lambda x: ck.logsumexp(x, 1), lambda x: x.logsumexp(1)),
        ("softmax backward", "x", 3, ck.softmax, lambda x: x.softmax(-1), True),
        ("RMS norm", "xr", 2, ck.rms_norm, torch_rms_norm),
        ("embedding", "ix", 2, ck.embedding, functional.embedding),
        ("embedding backward", "ix", 2, ck.embedding, functional.embedding, True),
    ]
    rope = Case("rope", (32, 1024, 64, 128), dtype, "xa", 2, lambda x, _: ck.rope(x), torch_rope)
    return [*(Case(name, shape, dtype, *rest) for name, *rest in rows), rope]


ADAMW = Case("AdamW", (2**27,), "float32", "xx", 7, ck.optim.AdamW, torch.optim.AdamW)
TABLES = {
    "grid": [*by_width((32768, 8192), "bfloat16"), *long_rows("bfloat16"), ADAMW],
    "narrow": by_width((262144, 768), "bfloat16"),
    "float32": [*by_width((32768, 8192), "float32"), *long_rows("float32")],
    "others": others((32768, 8192), "bfloat16"),
}


def make_input(kind: str, case: Case) -> Any:
    if kind == "a":
        half = case.shape[3] // 2
        angles = torch.arange(case.shape[1])[:, None, None] * 10000.0 ** (-torch.arange(half) / half)
        return torch.stack([angles.cos(), angles.sin()]).to("cuda", getattr(torch, case.dtype))
    if kind in "ti":
        return torch.randint(case.shape[kind == "t"], case.shape[:1], device="cuda")
    return torch.randn(case.shape if kind == "x" else case.shape[-1:], dtype=getattr(torch, case.dtype), device="cuda")


def forward_calls(case: Case, tensors: list[Any], compiled: Callable[..., Any]) -> Calls:
    arrays = [cupy.from_dlpack(x) for x in tensors]
    return {
        "cukern": lambda: [case.ours(*arrays)],
        "eager": lambda: [case.theirs(*tensors)],
        "compiled": lambda: [compiled(*tensors)],
    }


def backward_calls(case: Case, tensors: list[Any], compiled: Callable[..., Any]) -> Calls:
    arrays = [cupy.from_dlpack(x) for x in tensors]
    chosen = [i for i, x in enumerate(tensors) if x.is_floating_point()]

    def ours(*floats: Any) -> Any:
        return case.ours(*(floats[chosen.index(i)] if i in chosen else x for i, x in enumerate(arrays)))

    result, pullback = ck.vjp(ours, *(arrays[i] for i in chosen))
    dy = torch.randn_like(torch.from_dlpack(result))
    calls: Calls = {"cukern": functools.partial(pullback, cupy.from_dlpack(dy))}
    leaves = [tensors[i].requires_grad_() for i in chosen]
    for name, function in (("eager", case.theirs), ("compiled", compiled)):
        y = function(*tensors)
        calls[name] = functools.partial(torch.autograd.grad, y, leaves, dy.to(y.dtype), retain_graph=True)
    return calls


def adamw_calls(start: Any, gradient: Any) -> Calls:
    def stepping(step: Callable[[], Any], parameter: Any) -> Callable[[], Any]:
        return lambda: (step(), [parameter])[1]

    ours = cupy.from_dlpack(start.clone())
    step = functools.partial(ck.optim.AdamW([ours], lr=0.5).step, [cupy.from_dlpack(gradient)])
    calls = {"cukern": stepping(step, ours)}
    for name in ("eager", "compiled"):
        parameter = start.clone().requires_grad_()
        parameter.grad = gradient
        optimizer = torch.optim.AdamW([parameter], lr=0.5, fused=name == "eager" or None)
        calls[name] = stepping(optimizer.step if name == "eager" else torch.compile(optimizer.step), parameter)
    return calls


def contenders(case: Case) -> Calls:
    """Each gives a list of its results, from the same random inputs."""
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # a backward that is run again may not overwrite what it saved
    tensors = [make_input(kind, case) for kind in case.inputs]
    if case is ADAMW:
        return adamw_calls(*tensors)
    compiled = torch.compile(lambda *inputs: case.theirs(*inputs), dynamic=False)
    return (backward_calls if case.backward else forward_calls)(case, tensors, compiled)


def copy_rate(timer: DeviceTimer) -> float:
    source, target = torch.empty((2, 2**29), dtype=torch.uint8, device="cuda")
    return 2 * len(source) / median_seconds({"copy": lambda: target.copy_(source)}, timer)["copy"]


def print_table(cases: list[Case], timer: DeviceTimer) -> None:
    table = Table("Operator", "cukern", "Eager", "Compiled", "Ratio")
    for case in cases:
        calls = contenders(case)
        # torch rounds the log-probabilities to 16 bits, which moves each probability by a few percent.
        check_agreement(calls, "compiled", overall=3e-2, in_a_tile=0.1 if case.ours is ck.cross_entropy else 3e-2)
        seconds = median_seconds(calls, timer)
        ratio = min(seconds["eager"], seconds["compiled"]) / seconds["cukern"]
        rates = (f"{case.bytes / seconds[name] / 1e9:.0f}" for name in ("cukern", "eager", "compiled"))
        table.row(case.title(cases[0].shape), *rates, table.ratio(ratio))
        del calls
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
    table.finish(*[f"A plain copy does {copy_rate(timer) / 1e9:.0f} GB/s."] if cases is TABLES["grid"] else [])


GPT2_MATRICES = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 12
# The optimizer, its options, and its float32 parameters' name and shapes.
OPTIMIZERS: list[tuple[str, dict[str, Any], str, list[Any]]] = [
    ("SGD", {}, "2^27", [(2**27,)]),
    ("SGD", {"momentum": 0.9}, "2^27", [(2**27,)]),
    ("SGD", {"momentum": 0.9}, "GPT-2's 48 matrices", GPT2_MATRICES),
    ("Muon", {}, "GPT-2's 48 matrices", GPT2_MATRICES),
    ("Muon", {}, "4 of 4096 x 4096", [(4096, 4096)] * 4),
]


def optimizer_calls(name: str, options: dict[str, Any], shapes: list[Any]) -> Calls:
    """The parameters start at zero, so that comparing them compares the steps. torch has only one form of Muon."""

    def stepping(step: Callable[[], Any], parameters: list[Any]) -> Callable[[], Any]:
        return lambda: (step(), parameters)[1]

    gradients = [torch.randn(shape, device="cuda") for shape in shapes]
    ours = [cupy.from_dlpack(torch.zeros_like(x)) for x in gradients]
    optimizer = getattr(ck.optim, name)(ours, lr=0.01, **options)
    calls = {"cukern": stepping(functools.partial(optimizer.step, [cupy.from_dlpack(x) for x in gradients]), ours)}
    for form in ("fused", "foreach") if name == "SGD" else ("eager",):
        parameters = [torch.zeros_like(x) for x in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        chosen = options if form == "eager" else options | {form: True}
        calls[form] = stepping(getattr(torch.optim, name)(parameters, lr=0.01, **chosen).step, parameters)
    return calls


def print_optimizers(timer: DeviceTimer) -> None:
    table = Table("Optimizer", "Parameters", "cukern", "torch's fastest form", "Ratio")
    for name, options, label, shapes in OPTIMIZERS:
        calls = optimizer_calls(name, options, shapes)
        # Each Muon is 1 to 2% from the exact step, since it iterates in bfloat16.
        check_agreement(calls, list(calls)[-1], **({"overall": 4e-2, "in_a_tile": 8e-2} if name == "Muon" else {}))
        seconds = median_seconds(calls, timer)
        ours, form = seconds.pop("cukern"), min(seconds, key=seconds.__getitem__)
        theirs = f"{1e3 * seconds[form]:.3f} ({form})"
        table.row(" with ".join([name, *options]), label, f"{1e3 * ours:.3f}", theirs, f"{seconds[form] / ours:.2f}")
        del calls
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
    table.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["grid"], metavar="|".join([*TABLES, "optimizers"]))
    names, timer = parser.parse_args().tables, DeviceTimer()
    for name in names:
        if name == "optimizers":
            print_optimizers(timer)
        else:
            print_table(TABLES[name], timer)


if __name__ == "__main__":
    main()
