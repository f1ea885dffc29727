"""Attention with precision="int8" beside FlashAttention-3's FP8 and cukern's own 16 bits: speed, or error.

python -m benchmarks.attention_int8 [--off-grid | --errors] [--alone] [--only WORD ...]

cukern's time includes quantising its 16-bit inputs. FA3 is given inputs that are in e4m3 already, with a scale for each
sequence and KV head. Needs a Hopper GPU, torch with CUDA, and the wheel fa3-fwd.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
import torch

import cukern as ck
from benchmarks.agreement import assert_agree
from benchmarks.attention_shapes import COLUMNS, Shape
from benchmarks.contest import Contest, flags
from benchmarks.tables import Table
from benchmarks.turns import median_seconds

GRID = [Shape(128, causal, 16384, 1, 16, 16) for causal in (False, True)]
OFF_GRID = [
    Shape(128, False, 1024, 16, 16, 16),
    Shape(128, True, 1024, 16, 16, 16),
    Shape(128, False, 4096, 4, 16, 16),
    Shape(128, True, 4096, 4, 16, 16),
    Shape(128, True, 3000, 1, 32, 8),
    Shape(128, True, 8192, 2, 32, 8),
    Shape(128, True, 65536, 1, 2, 2),
    Shape(96, False, 7777, 2, 16, 16),
    Shape(64, False, 8192, 1, 32, 32),
    Shape(64, True, 8192, 1, 32, 32),
]
CONTENDERS = "cukern", "FA3", "cukern 16 bits"


def ours(inputs: Sequence[Any], **options: Any) -> Callable[[], Any]:
    return partial(ck.attention, *map(cupy.from_dlpack, inputs), **options)


def fa3(inputs: Sequence[Any], *, causal: bool) -> Callable[[], Any]:
    from fa3_fwd_interface import flash_attn_func

    batches, _, kv_heads, _ = inputs[1].shape
    codes, scales = [], {}
    for name, x in zip("qkv", inputs, strict=True):
        grouped = x.float().reshape(batches, x.shape[1], kv_heads, -1)
        scale = grouped.abs().amax((1, 3), keepdim=True) / 448
        codes.append((grouped / scale).to(torch.float8_e4m3fn).reshape(x.shape))
        scales[f"{name}_descale"] = scale.reshape(batches, kv_heads)
    return partial(flash_attn_func, *codes, causal=causal, **scales)


def enter(contest: Contest, row: str, inputs: Sequence[Any], causal: bool) -> dict[str, Callable[[], Any]]:
    makers = partial(ours, inputs, precision="int8"), partial(fa3, inputs), partial(ours, inputs)
    return contest.enter(row, {x: partial(make, causal=causal) for x, make in zip(CONTENDERS, makers, strict=True)})


def result(call: Callable[[], Any]) -> Any:
    return (x if torch.is_tensor(x := call()) else torch.from_dlpack(x)).float()


def print_speeds(contest: Contest, shapes: Sequence[Shape]) -> None:
    for shape in shapes:
        if not contest.wants(row := " ".join(map(str, shape.cells))):
            continue
        calls = enter(contest, row, shape.inputs(), shape.causal)
        with contest.caught(row):
            wanted = result(calls["cukern 16 bits"])
            assert_agree(row, result(calls["cukern"]), wanted, overall=0.05, in_a_tile=0.08)
            if "FA3" in calls:
                assert_agree(f"{row}, FA3", result(calls["FA3"]), wanted, overall=0.25, in_a_tile=0.5)
            seconds = median_seconds(calls, contest.timer)
            contest.table.row(*shape.cells, *contest.rates(seconds, shape.flop / 1e12, CONTENDERS))


def print_errors(contest: Contest) -> None:
    with np.load(files("cukern") / "_cli" / "demo" / "activations.npz") as data:  # type: ignore[arg-type]
        real = [torch.from_numpy(data[name].view(np.int16)).cuda().view(torch.bfloat16) for name in "qkv"]
    torch.manual_seed(0)
    normal = Shape(128, True, 4096, 1, 2, 2).inputs()
    q, k, v = Shape(128, False, 131072, 1, 1, 1).inputs()
    cases = {
        "SmolLM2, layer 12": (real, True),
        "Normal, 4,096 keys": (normal, True),
        "The same, with 0.1% of values times 10": (
            [x + 9 * x * (torch.rand(x.shape).cuda() < 1e-3) for x in normal],
            True,
        ),
        "The same, with keys of mean 5": ([normal[0], normal[1] + 5, normal[2]], True),
        "128k keys, with values of mean 1": ([q[:, :8192], k, v + 1], False),
    }
    for row, (inputs, causal) in cases.items():
        exact, calls = in_float64(*inputs, causal=causal), enter(contest, row, inputs, causal)
        errors = {name: float((result(call) - exact).norm() / exact.norm()) for name, call in calls.items()}
        contest.table.row(row, *(f"{errors[x]:.2%}" if x in errors else "" for x in CONTENDERS))


def in_float64(q: Any, k: Any, v: Any, *, causal: bool) -> Any:
    q, k, v = (x.double().repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)


def main() -> None:
    parser = flags(__doc__)
    parser.add_argument("--errors", action="store_true", help="the relative L2 errors against float64")
    asked, names = parser.parse_args(), ("cukern int8", "FA3 FP8", "cukern 16 bits")
    contest = Contest(asked, Table("Inputs", *names) if asked.errors else Table(*COLUMNS, *names, "Ratio to FA3"))
    if asked.errors:
        print_errors(contest)
    else:
        print_speeds(contest, OFF_GRID if asked.off_grid else GRID)
    contest.finish()


if __name__ == "__main__":
    main()
