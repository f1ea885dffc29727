"""The wall time of small calls against torch eager, with cukern's checks on. A ratio above 1 is in cukern's favour.

    python -m benchmarks.host [--others] [PART_OF_A_NAME ...]

Each call of the grid is timed on the same arrays, and on changing ones: every call then reads its own copy of the
inputs, and the results are held, so that no address repeats. Needs a GPU, and torch with CUDA.
"""

import argparse
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import torch
from torch.nn import functional

import cukern as ck
from benchmarks.agreement import assert_agree
from benchmarks.tables import Table
from benchmarks.wall_time import burst_seconds, median_wall_seconds
from cukern.torch import scaled_dot_product_attention

DEVICE, ROUNDS, LONGEST_BURST, BURST_SECONDS = "cuda", 11, 200, 0.01
Function = Callable[..., Any]


class Row(NamedTuple):
    name: str
    inputs: Sequence[Any]  # tensors; cukern gets CuPy arrays of the same values unless it `takes_tensors`
    ours: Function
    theirs: Function
    judge: Function | None = None  # what `ours` must agree with, if that is not `theirs`
    takes_tensors: bool = False


def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def mlp_loss(library: Any, params: Sequence[Any], x: Any, targets: Any) -> Any:
    for layer in range(0, len(params), 2):
        x = library.linear(library.gelu(x) if layer else x, params[layer], params[layer + 1])
    return library.cross_entropy(x, targets)


def grid() -> list[Row]:
    x, y, weight, vector = normal(64, 256), normal(64, 256), normal(256, 256) / 16, normal(256)
    wide, ids = normal(64, 64, dtype=torch.float32), torch.randint(256, (64,), device=DEVICE)
    token_major, head_major = ([normal(*shape) for _ in "qkv"] for shape in ((1, 128, 2, 64), (1, 2, 128, 64)))
    band = torch.ones(128, 128, dtype=torch.bool, device=DEVICE).tril().triu(-32)
    params = [each.clone().requires_grad_() for each in [weight, vector] * 3]
    mlp_grad = ck.grad(mlp_loss, argnums=1)

    def windowed(q: Any, k: Any, v: Any) -> Any:
        return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), band).transpose(1, 2)

    return [
        Row("`add`", [x, y], ck.add, torch.add),
        Row("`linear`", [x, weight, vector], ck.linear, functional.linear),
        Row("float32 `matmul`", [wide, wide + 1], ck.matmul, torch.matmul),
        Row("`softmax`", [x], lambda x: ck.softmax(x, -1), lambda x: torch.softmax(x, -1)),
        Row(
            "`layer_norm`",
            [x, vector, vector + 1],
            lambda x, weight, bias: ck.layer_norm(x, weight, bias),
            lambda x, weight, bias: functional.layer_norm(x, (256,), weight, bias),
        ),
        Row("`sum`", [x], lambda x: ck.sum(x, -1), lambda x: torch.sum(x, -1)),
        Row("`embedding`", [ids, weight], ck.embedding, functional.embedding),
        Row("`cross_entropy`", [x, ids], ck.cross_entropy, functional.cross_entropy),
        Row("`concatenate`", [x, y], lambda x, y: ck.concatenate([x, y]), lambda x, y: torch.cat([x, y])),
        # torch has no window, and a mask would slow it. It is timed on causal attention over as many elements.
        Row(
            "Windowed `attention`, beside torch's causal one",
            [*token_major, *head_major],
            lambda q, k, v, *_: ck.attention(q, k, v, window=(32, 0)),
            lambda _q, _k, _v, q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            judge=lambda q, k, v, *_: windowed(q, k, v),
        ),
        Row(
            "`cukern.torch`'s attention",
            head_major,
            scaled_dot_product_attention,
            functional.scaled_dot_product_attention,
            takes_tensors=True,
        ),
        Row(
            "The gradient of a 3-layer MLP",
            [x, ids, *params],
            lambda x, ids, *params: mlp_grad(ck, params, x, ids),
            lambda x, ids, *params: torch.autograd.grad(mlp_loss(functional, params, x, ids), params),
        ),
    ]


def others() -> list[Row]:
    x, y, square = normal(64, 256), normal(64, 256), normal(128, 128)
    q, k, v, heads = normal(2, 1, 1, 128), normal(2, 128, 1, 128), normal(2, 128, 1, 128), normal(1, 32, 4, 64)
    qkv = [normal(1, 2, 128, 64).requires_grad_() for _ in "qkv"]
    our_factors, their_factors = itertools.count(1.5, 1 / 64), itertools.count(1.5, 1 / 64)
    angles = torch.outer(torch.arange(32.0), 10000 ** (torch.arange(32.0) / -32)).repeat(1, 2)[:, None]
    cos, sin = (table.to(DEVICE, torch.bfloat16) for table in (angles.cos(), angles.sin()))

    def rope(x: Any) -> Any:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    def squared_error(x: Any, y: Any) -> Any:
        return ((x - y) ** 2).mean(-1)

    def with_backward(attention: Function) -> Function:
        return lambda dout, *qkv: torch.autograd.grad(attention(*qkv), qkv, dout)

    return [
        Row(
            "`add` with `out=`",
            [x, y, x + y],
            lambda x, y, out: ck.add(x, y, out=out),
            lambda x, y, out: torch.add(x, y, out=out),
        ),
        Row(
            "`multiply` by a changing scalar",
            [x],
            lambda x: ck.multiply(x, next(our_factors)),
            lambda x: torch.mul(x, next(their_factors)),
        ),
        Row("`add` with a transposed input", [square, square + 1], lambda x, y: ck.add(x, y.T), lambda x, y: x + y.T),
        Row(
            "`attention_decode`",
            [q, k, v, *(each.transpose(1, 2) for each in (q, k, v))],
            lambda q, k, v, *_: ck.attention_decode(q, k, v),
            lambda _q, _k, _v, q, k, v: functional.scaled_dot_product_attention(q, k, v),
        ),
        Row("`rope`, beside its formula in torch", [heads], ck.rope, rope),
        Row("A fused formula of three operators", [x, y], ck.fuse(squared_error), squared_error),
        Row(
            "`cukern.torch`'s attention, with its backward pass",
            [normal(1, 2, 128, 64), *qkv],
            with_backward(scaled_dot_product_attention),
            with_backward(functional.scaled_dot_product_attention),
            takes_tensors=True,
        ),
    ]


def copies(row: Row, count: int) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
    """`count` lists of arguments for cukern, and as many for torch."""
    stacks = [x.detach().expand(count, *x.shape).contiguous() for x in row.inputs]
    tensors = [
        [each.detach().requires_grad_() for each in stack] if x.requires_grad else stack.unbind()
        for x, stack in zip(row.inputs, stacks, strict=True)
    ]
    arrays = tensors if row.takes_tensors else [list(cupy.from_dlpack(stack).copy()) for stack in stacks]
    return list(zip(*arrays, strict=True)), list(zip(*tensors, strict=True))


def results(result: Any) -> Sequence[Any]:
    return result if isinstance(result, list | tuple) else [result]


def check(row: Row, ours: Sequence[Any], theirs: Sequence[Any]) -> None:
    for got, wanted in zip(results(row.ours(*ours)), results((row.judge or row.theirs)(*theirs)), strict=True):
        got = got if row.takes_tensors else torch.from_dlpack(got)
        assert_agree(row.name, got.float(), wanted.float(), overall=2e-2, in_a_tile=5e-2)


def in_turn(function: Function, arguments: Iterable[Sequence[Any]], held: int) -> Callable[[], None]:
    """Each call takes the next arguments. It keeps its result until `held` more calls have been made."""
    slots: list[Any] = [None] * held
    turns = zip(itertools.cycle(range(held)), itertools.cycle(arguments))

    def call() -> None:
        slot, each = next(turns)
        slots[slot] = function(*each)

    return call


def grow_pool(result: Any, count: int) -> None:
    """Leaves room for `count` such results in their library's pool, so that no timed call waits for cudaMalloc."""
    spare = [(torch if torch.is_tensor(x) else cupy).empty_like(x) for x in results(result) for _ in range(count)]
    spare.clear()


def seconds(ours: Callable[[], None], theirs: Callable[[], None], burst: int) -> tuple[float, float]:
    medians = median_wall_seconds({"ours": ours, "theirs": theirs}, rounds=ROUNDS, burst=burst)
    return medians["ours"], medians["theirs"]


def measure(row: Row) -> Iterator[tuple[float, float]]:
    """cukern's and torch's seconds, on the same arrays and then on changing ones."""
    ours, theirs = copies(row, 1)
    check(row, ours[0], theirs[0])
    calls = in_turn(row.ours, ours, 1), in_turn(row.theirs, theirs, 1)
    slowest = max(min(burst_seconds(call, 3) for _ in range(3)) for call in calls)
    burst = min(max(round(BURST_SECONDS / slowest), 10), LONGEST_BURST)
    yield seconds(*calls, burst)
    count = ROUNDS * burst
    grow_pool(row.ours(*ours[0]), count)
    grow_pool(row.theirs(*theirs[0]), count)
    ours, theirs = copies(row, count)
    yield seconds(in_turn(row.ours, ours, count), in_turn(row.theirs, theirs, count), burst)


def first_calls() -> tuple[float, float]:
    """The seconds of an `add` whose shape is new each time, and whose kernel is already compiled."""
    count, tensor = ROUNDS * LONGEST_BURST // 10, normal(256, 256)
    ours, theirs = ([(x[: 2 + i],) * 2 for i in range(count)] for x in (cupy.from_dlpack(tensor), tensor))
    grow_pool(ours[-1], 2)
    return seconds(in_turn(ck.add, ours, 1), in_turn(torch.add, theirs, 1), LONGEST_BURST // 10)


def microseconds(*times: float) -> list[str]:
    return [f"{each * 1e6:.{1 if each < 1e-4 else 0}f}" for each in times]


def print_grid(wants: Callable[[str], bool]) -> None:
    table = Table("Call", "cukern", "torch", "Ratio", "New addresses: cukern", "torch", "Ratio")
    for row in grid():
        if wants(row.name):
            cells = []
            for (ours, theirs), group in zip(measure(row), ("on the same arrays", "on new addresses"), strict=True):
                cells += [*microseconds(ours, theirs), table.ratio(theirs / ours, group)]
            table.row(row.name, *cells)
    table.finish()


def print_others(wants: Callable[[str], bool]) -> None:
    table = Table("Call", "cukern", "torch", "Ratio")
    times = {row.name: next(measure(row)) for row in others() if wants(row.name)}
    if wants(name := "`add` with a new shape each time"):
        times[name] = first_calls()
    for name, (ours, theirs) in times.items():
        table.row(name, *microseconds(ours, theirs), f"{theirs / ours:.2f}")
    table.finish()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="only the calls whose names contain one of these")
    parser.add_argument("--others", action="store_true", help="the calls that the grid leaves out")
    asked = parser.parse_args()
    torch.manual_seed(0)
    (print_others if asked.others else print_grid)(lambda row: any(name in row for name in asked.names))


if __name__ == "__main__":
    main()
