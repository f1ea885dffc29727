"""ck.fuse beside torch.compile, forward and backward, in one process. Prints the tables of docs/performance.md.

python -m benchmarks.fusion         # the grid
python -m benchmarks.fusion others  # formulas, shapes and dtypes that the grid leaves out

Needs a GPU with 20 GiB, and torch with CUDA.
"""

import argparse
import functools
from collections.abc import Callable, Iterable
from types import SimpleNamespace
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
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("abs", "exp", "logsumexp", "rsqrt", "sigmoid", "tanh", "where")},
    gelu=functional.gelu,
    softplus=functional.softplus,
    softmax=lambda x: x.softmax(-1),
    log_softmax=lambda x: x.log_softmax(-1),
    layer_norm=lambda x: functional.layer_norm(x, x.shape[-1:]),
    rms_norm=lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-6),
)


# Each formula takes the library, and then its arrays.
def adaptive_norm(lib: Any, x: Any, scale: Any, shift: Any) -> Any:
    return lib.layer_norm(x) * (1 + scale) + shift


def gated_mish(lib: Any, x: Any, gate: Any) -> Any:
    return x * lib.tanh(lib.softplus(x)) * gate


def kl_divergence(lib: Any, p: Any, q: Any) -> Any:
    log_p, log_q = lib.log_softmax(p), lib.log_softmax(q)
    return (lib.exp(log_p) * (log_p - log_q)).sum(-1)


def dynamic_tanh(lib: Any, x: Any, alpha: Any, weight: Any, bias: Any) -> Any:
    return lib.tanh(alpha * x) * weight + bias


def gated_norm(lib: Any, x: Any, gate: Any, weight: Any) -> Any:
    return lib.rms_norm(x) * weight * lib.sigmoid(gate)


def cosine_similarity(lib: Any, a: Any, b: Any) -> Any:
    return (a * b).sum(-1) * lib.rsqrt((a * a).sum(-1) * (b * b).sum(-1))


def capped_softmax(lib: Any, scores: Any, bias: Any) -> Any:
    return lib.softmax(30 * lib.tanh(scores / 30) + bias)


def huber_loss(lib: Any, x: Any, y: Any) -> Any:
    error = lib.abs(x - y)
    return lib.where(error < 1, 0.5 * error**2, error - 0.5).mean(-1)


def geglu(lib: Any, gate: Any, up: Any) -> Any:
    return lib.gelu(gate) * up


class Case(NamedTuple):
    name: str
    formula: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    dtype: str = "bfloat16"


X, PER_SAMPLE, ROW = (32, 1024, 4096), (32, 1, 4096), (4096,)
TABLES = {
    "grid": [
        Case("`layer_norm(x) * (1 + s) + t`", adaptive_norm, [X, PER_SAMPLE, PER_SAMPLE]),
        Case("Mish times a gate", gated_mish, [X, X]),
        Case("KL divergence", kl_divergence, [X, X]),
    ],
    "others": [
        Case("`tanh(a * x) * w + b`", dynamic_tanh, [X, (), ROW, ROW]),
        Case("GELU times a gate", geglu, [(8192, 14336)] * 2),
        Case("Gated RMS norm of each head", gated_norm, [(32768, 32, 128)] * 2 + [(128,)]),
        Case("Cosine similarity", cosine_similarity, [(131072, 768)] * 2),
        Case("Capped softmax with a bias", capped_softmax, [(8, 16, 1024, 1024), (16, 1024, 1024)]),
        Case("KL divergence", kl_divergence, [(2048, 50257)] * 2),
        Case("Huber loss, float32", huber_loss, [(65536, 1000)] * 2, "float32"),
        Case("`layer_norm(x) * (1 + s) + t`", adaptive_norm, [(256, 256, 1152), (256, 1, 1152), (256, 1, 1152)]),
    ],
}


def contenders(case: Case) -> tuple[Calls, Calls]:
    """The forward calls and the backward calls. Each gives a list of its results, from the same random inputs."""
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # a backward that is run again may not overwrite what it saved
    tensors = [torch.randn(shape, dtype=getattr(torch, case.dtype), device="cuda") for shape in case.shapes]
    arrays, leaves = [cupy.from_dlpack(x) for x in tensors], [x.detach().requires_grad_() for x in tensors]
    ours = ck.fuse(functools.partial(case.formula, ck))
    theirs = torch.compile(lambda *inputs: case.formula(TORCH, *inputs), dynamic=False)
    y, pullback = theirs(*leaves), ck.vjp(ours, *arrays)[1]
    dy = torch.randn_like(y)
    return {"cukern": lambda: [ours(*arrays)], "compiled": lambda: [theirs(*tensors)]}, {
        "cukern": functools.partial(pullback, cupy.from_dlpack(dy)),
        "compiled": functools.partial(torch.autograd.grad, y, leaves, dy, retain_graph=True),
    }


def print_table(cases: Iterable[Case], timer: DeviceTimer) -> None:
    table = Table("Formula", "Shape", "Forward", "torch", "Ratio", "Backward", "torch", "Ratio")
    for case in cases:
        cells = []
        for calls in contenders(case):
            # torch saves values in 16 bits for its backward pass.
            check_agreement(calls, "compiled", overall=3e-2, in_a_tile=0.1)
            seconds = median_seconds(calls, timer)
            ratio = table.ratio(seconds["compiled"] / seconds["cukern"])
            cells += [f"{1e3 * seconds['cukern']:.3f}", f"{1e3 * seconds['compiled']:.3f}", ratio]
        table.row(case.name, " x ".join(map(str, case.shapes[0])), *cells)
        del calls
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
    table.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["grid"], metavar="|".join(TABLES))
    for name in parser.parse_args().tables:
        print_table(TABLES[name], DeviceTimer())


if __name__ == "__main__":
    main()
