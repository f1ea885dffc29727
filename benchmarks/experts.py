"""ck.grouped_linear, ck.moe and ck.swiglu_mlp beside torch. Prints the tables of docs/performance.md.

python -m benchmarks.experts
python -m benchmarks.experts --off-grid         # other models' shapes, skewed routing, and decoding
python -m benchmarks.experts --only moe --compile  # with the torch layer under torch.compile as a further peer

Needs a Hopper GPU, and torch with CUDA.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch
from torch.nn import functional

import cukern as ck
from benchmarks.contest import Contest, flags
from benchmarks.tables import check_agreement, print_header, print_row
from benchmarks.turns import median_seconds

Calls = Mapping[str, Callable[[], Sequence[Any]]]
FEWEST_TO_TRAIN = 4096  # With fewer tokens, torch's backward pass would wait for the host.


class Grouped(NamedTuple):
    rows: int
    groups: int
    outputs: int
    inputs: int


class Mixture(NamedTuple):
    tokens: int
    width: int
    k: int
    experts: int
    hidden: int
    skew: float = 0.0  # the deviation of a bias on the router's scores, which makes some experts popular


class Mlp(NamedTuple):
    tokens: int
    width: int
    hidden: int


GRID: list[Any] = [
    Grouped(16384, 8, 14336, 4096),
    Grouped(65536, 128, 1536, 2048),
    Mixture(16384, 2048, 8, 128, 768),
    Mlp(8192, 2048, 8192),
]
OFF_GRID: list[Any] = [
    Grouped(8192, 64, 1408, 2048),
    Grouped(30000, 20, 1000, 1000),
    Grouped(131072, 4, 256, 256),
    Grouped(256, 64, 2048, 2048),
    Mixture(16384, 2048, 8, 128, 768, skew=0.5),
    Mixture(4096, 4096, 2, 8, 14336),
    Mixture(24576, 1536, 8, 128, 256),
    *(Mixture(tokens, 2048, 8, 128, 768) for tokens in (1024, 256, 64, 8, 1)),
    Mixture(4, 4096, 2, 8, 14336),
    Mlp(4096, 4096, 14336),
    Mlp(8192, 576, 1536),
    Mlp(16, 2048, 8192),
]


def normal(*shape: int, scale: float = 1.0) -> Any:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16).mul_(scale)


def weights(*shape: int) -> Any:
    return normal(*shape, scale=shape[-1] ** -0.5)


def grouped_mm(x: Any, weight: Any, ends: Any) -> Any:
    return torch._grouped_mm(x, weight.transpose(1, 2), offs=ends)


def grouped_products(shape: Grouped) -> dict[str, Calls]:
    """The groups' sizes range from nearly nothing to about twice their mean."""
    random = np.random.default_rng(0)
    shares = random.random(shape.groups)
    offsets = np.cumsum([0, *random.multinomial(shape.rows, shares / shares.sum())], dtype=np.int32)
    x, dy, weight = normal(shape.rows, shape.inputs), normal(shape.rows, shape.outputs), weights(*shape[1:])
    ends = torch.asarray(offsets[1:], device="cuda")
    ours_x, ours_dy, ours_weight, ours_offsets = *map(cupy.from_dlpack, (x, dy, weight)), cupy.asarray(offsets)
    _, to_x = ck.vjp(lambda x: ck.grouped_linear(x, ours_weight, ours_offsets), ours_x)
    _, to_weight = ck.vjp(lambda weight: ck.grouped_linear(ours_x, weight, ours_offsets), ours_weight)
    return {
        "forward": {
            "cukern": lambda: [ck.grouped_linear(ours_x, ours_weight, ours_offsets)],
            "torch": lambda: [grouped_mm(x, weight, ends)],
        },
        "dX": {"cukern": partial(to_x, ours_dy), "torch": lambda: [torch._grouped_mm(dy, weight, offs=ends)]},
        "dW": {"cukern": partial(to_weight, ours_dy), "torch": lambda: [torch._grouped_mm(dy.T, x, offs=ends)]},
    }


class Permute(torch.autograd.Function):  # type: ignore[misc]
    """From tokens to rows in the experts' order, or back. Both ways gather, which is faster than `index_add`."""

    @staticmethod
    def forward(context: Any, x: Any, token_of_row: Any, rows_of_token: Any, combines: bool) -> Any:
        context.save_for_backward(token_of_row, rows_of_token)
        context.combines = combines
        return x[rows_of_token].sum(1) if combines else x[token_of_row]

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        token_of_row, rows_of_token = context.saved_tensors
        return dy[token_of_row] if context.combines else dy[rows_of_token].sum(1), None, None, None


def torch_moe(experts: Any, x: Any, gates: Any, gate_up: Any, down: Any) -> Any:
    """It reads nothing back, and applies the gates to the hidden layer, which is the narrowest."""
    ordered, pair_of_row = experts.flatten().sort(stable=True)
    ends = torch.searchsorted(ordered, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    rows = torch.empty_like(pair_of_row).scatter_(0, pair_of_row, torch.arange(len(ordered), device=x.device))
    order = pair_of_row // experts.shape[1], rows.view(experts.shape)
    gate, up = grouped_mm(Permute.apply(x, *order, False), gate_up, ends).chunk(2, 1)
    hidden = functional.silu(gate) * up * gates.flatten().gather(0, pair_of_row)[:, None]
    return Permute.apply(grouped_mm(hidden, down, ends), *order, True)


def passes(ours: Mapping[str, Any], theirs: Mapping[str, Any], inputs: Sequence[Any], dy: Any) -> dict[str, Calls]:
    """The forward pass alone, and together with all gradients."""
    arrays, ours_dy = list(map(cupy.from_dlpack, inputs)), cupy.from_dlpack(dy)
    leaves = [x.detach().requires_grad_() for x in inputs]

    def our_step(function: Any) -> list[Any]:
        result, pullback = ck.vjp(function, *arrays)
        return [result, *pullback(ours_dy)]

    def their_step(function: Any) -> list[Any]:
        result = function(*leaves)
        return [result, *torch.autograd.grad(result, leaves, dy)]

    def forward(function: Any, arguments: Sequence[Any]) -> list[Any]:
        return [function(*arguments)]

    both = {**ours, **theirs}.items()
    forwards = {name: partial(forward, f, arrays if name in ours else inputs) for name, f in both}
    steps = {name: partial(our_step if name in ours else their_step, f) for name, f in both}
    return {"forward": forwards} if len(dy) < FEWEST_TO_TRAIN else {"forward": forwards, "forward and backward": steps}


def mixture_passes(shape: Mixture, compiles: bool) -> dict[str, Calls]:
    tokens, width, k, count, hidden, skew = shape
    scores, experts = (torch.randn(tokens, count, device="cuda") + skew * torch.randn(count, device="cuda")).topk(k)
    inputs = normal(tokens, width), scores.softmax(1).bfloat16(), weights(count, 2 * hidden, width)
    ours_experts, theirs = cupy.from_dlpack(experts), {"torch": partial(torch_moe, experts)}
    if compiles:
        theirs["torch.compile"] = partial(torch.compile(torch_moe, dynamic=False), experts)
    ours = {"cukern": lambda x, *others: ck.moe(x, ours_experts, *others)}
    return passes(ours, theirs, [*inputs, weights(count, width, hidden)], normal(tokens, width))


def mlp_passes(shape: Mlp, compiles: bool) -> dict[str, Calls]:
    def torch_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def unfused(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return ck.linear(ck.swiglu(ck.linear(x, gate), ck.linear(x, up)), down)

    tokens, width, hidden = shape
    inputs = normal(tokens, width), weights(hidden, width), weights(hidden, width), weights(width, hidden)
    theirs = {"torch": torch_mlp} | ({"torch.compile": torch.compile(torch_mlp, dynamic=False)} if compiles else {})
    return passes({"cukern": ck.swiglu_mlp, "cukern unfused": unfused}, theirs, inputs, normal(tokens, width))


def describe(shape: Any) -> tuple[str, str, float]:
    """The function, the sizes, and the FLOP of the forward pass."""
    if isinstance(shape, Grouped):
        rows, groups, outputs, inputs = shape
        return "grouped_linear", f"{rows} rows, {groups} x ({outputs}, {inputs})", 2 * rows * outputs * inputs
    flop = 6 * shape.tokens * shape.width * shape.hidden
    if isinstance(shape, Mlp):
        return "swiglu_mlp", f"{shape.tokens} tokens, width {shape.width}, hidden {shape.hidden}", flop
    sizes = f"{shape.tokens} tokens, width {shape.width}, {shape.k} of {shape.experts} experts of {shape.hidden}"
    return "moe", sizes + ", skewed" * bool(shape.skew), flop * shape.k


def print_shape(contest: Contest, shape: Any, *, compiles: bool, alone: bool) -> None:
    torch.manual_seed(0)
    function, sizes, flop = describe(shape)
    if isinstance(shape, Grouped):
        contests = grouped_products(shape)
    else:
        contests = mlp_passes(shape, compiles) if isinstance(shape, Mlp) else mixture_passes(shape, compiles)
    for work, calls in contests.items():
        if alone:
            calls = {name: call for name, call in calls.items() if name.startswith("cukern")}
        else:
            # Each contender rounds to bfloat16 up to seven times on the way to a gradient, and at its own points.
            check_agreement(calls, "torch", **({} if isinstance(shape, Grouped) else {"overall": 1e-2}))
        seconds = median_seconds(calls, contest.timer)
        rate = flop * (3 if "backward" in work else 1) / seconds["cukern"] / 1e12
        others = "; ".join(f"{name} {1e6 * each:.0f}" for name, each in seconds.items() if name != "cukern")
        ratio = contest.ratio(seconds, function)
        print_row(function, sizes, work, f"{rate:.0f}", f"{1e6 * seconds['cukern']:.0f}", others, ratio)


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--compile", action="store_true", help="add torch.compile as a peer")
    asked = parser.parse_args()
    contest = Contest(asked)
    print_header(contest.timer, "microseconds", "Function", "Sizes", "Pass", "TFLOP/s", "cukern", "Others", "Ratio")
    for shape in OFF_GRID if asked.off_grid else GRID:
        if contest.wants(row := " ".join(describe(shape)[:2])):
            with contest.caught(row):
                print_shape(contest, shape, compiles=asked.compile, alone=asked.alone)
            cupy.get_default_memory_pool().free_all_blocks()
            torch.cuda.empty_cache()
    contest.print_summary()
    contest.exit_if_any()


if __name__ == "__main__":
    main()
