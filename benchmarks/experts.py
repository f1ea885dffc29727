"""ck.grouped_linear, ck.moe and ck.swiglu_mlp beside torch. Prints the tables of docs/performance.md.

python -m benchmarks.experts             # grouped products
python -m benchmarks.experts --layers    # a mixture of experts, and an MLP
python -m benchmarks.experts --compile   # that mixture, with the torch layer under torch.compile as a further peer
python -m benchmarks.experts --off-grid  # other models' shapes, skewed routing, and decoding

Needs a Hopper GPU, and torch with CUDA.
"""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TextIO

import cupy
import numpy as np
import torch
from torch.nn import functional

import cukern as ck
from benchmarks.agreement import check_agreement
from benchmarks.contest import Contest, flags
from benchmarks.tables import Table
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


GROUPED = [Grouped(16384, 8, 14336, 4096), Grouped(65536, 128, 1536, 2048)]
LAYERS = [Mixture(16384, 2048, 8, 128, 768), Mlp(8192, 2048, 8192)]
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


def mlp_passes(shape: Mlp) -> dict[str, Calls]:
    def torch_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def unfused(x: Any, gate: Any, up: Any, down: Any) -> Any:
        return ck.linear(ck.swiglu(ck.linear(x, gate), ck.linear(x, up)), down)

    tokens, width, hidden = shape
    inputs = normal(tokens, width), weights(hidden, width), weights(hidden, width), weights(width, hidden)
    ours = {"cukern": ck.swiglu_mlp, "cukern unfused": unfused}
    return passes(ours, {"torch": torch_mlp}, inputs, normal(tokens, width))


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


class Timing(NamedTuple):
    shape: Any
    work: str  # which pass
    seconds: dict[str, float]

    def cells(self, *names: str) -> list[str]:
        """The pass, cukern's TFLOP/s, and these contenders' microseconds."""
        rate = describe(self.shape)[2] * (3 if "backward" in self.work else 1) / self.seconds["cukern"] / 1e12
        times = (f"{1e6 * self.seconds[name]:.0f}" if name in self.seconds else "" for name in names)
        return [self.work, f"{rate:.0f}", *times]


def time_shape(contest: Contest, shape: Any, asked: argparse.Namespace) -> Iterator[Timing]:
    torch.manual_seed(0)
    if isinstance(shape, Grouped):
        contests = grouped_products(shape)
    else:
        contests = mlp_passes(shape) if isinstance(shape, Mlp) else mixture_passes(shape, asked.compile)
    for work, calls in contests.items():
        if asked.alone:
            calls = {name: call for name, call in calls.items() if name.startswith("cukern")}
        else:
            # Each contender rounds to bfloat16 up to seven times on the way to a gradient, and at its own points.
            check_agreement(calls, "torch", **({} if isinstance(shape, Grouped) else {"overall": 1e-2}))
        yield Timing(shape, work, median_seconds(calls, contest.timer))


def timings(contest: Contest, shapes: Sequence[Any], asked: argparse.Namespace) -> Iterator[Timing]:
    for shape in shapes:
        if contest.wants(row := " ".join(describe(shape)[:2])):
            with contest.caught(row):
                yield from time_shape(contest, shape, asked)
            cupy.get_default_memory_pool().free_all_blocks()
            torch.cuda.empty_cache()


def print_grouped(asked: argparse.Namespace) -> None:
    contest = Contest(asked, Table("Rows", "Weights", "Pass", "TFLOP/s", "cukern", "torch", "Ratio"))
    for each in timings(contest, GROUPED, asked):
        sizes = each.shape.rows, "{} x ({}, {})".format(*each.shape[1:])
        contest.table.row(*sizes, *each.cells("cukern", "torch"), contest.ratio(each.seconds))
    contest.finish()


def print_layers(asked: argparse.Namespace, shapes: Sequence[Any], file: TextIO | None = None) -> Contest:
    """Off the grid, the ratios are gathered by function."""
    columns = "Function", "Sizes", "Pass", "TFLOP/s", "cukern", "Unfused", "torch", "Ratio"
    contest = Contest(asked, Table(*columns, file=file))
    for each in timings(contest, shapes, asked):
        function, sizes, _ = describe(each.shape)
        ratio = contest.ratio(each.seconds, f"`{function}`" if asked.off_grid else None)
        contest.table.row(f"`{function}`", sizes, *each.cells("cukern", "cukern unfused", "torch"), ratio)
    return contest


def print_compiled(asked: argparse.Namespace) -> None:
    contest = Contest(asked, Table("Pass", "`torch.compile`", "Ratio"))
    for each in timings(contest, LAYERS[:1], asked):
        contest.table.row(each.work, each.cells("torch.compile")[-1], contest.ratio(each.seconds, None))
    contest.finish()


def print_off_grid(asked: argparse.Namespace) -> None:
    summary = Table("Function", "Geometric mean", "Worst")
    contest = print_layers(asked, OFF_GRID, sys.stderr)
    for function, ratios in contest.table.ratios.items():
        summary.row(function, f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}")
    summary.finish()
    contest.exit_if_any()


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--layers", action="store_true")
    parser.add_argument("--compile", action="store_true")
    asked = parser.parse_args()
    if asked.off_grid:
        print_off_grid(asked)
    elif asked.compile:
        print_compiled(asked)
    elif asked.layers:
        print_layers(asked, LAYERS).finish()
    else:
        print_grouped(asked)


if __name__ == "__main__":
    main()
