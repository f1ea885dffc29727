"""Attention forward beside FlashAttention-3 and cuDNN, in one process. Prints the tables of docs/performance.md.

python -m benchmarks.attention             # the 18-shape grid
python -m benchmarks.attention --off-grid  # odd lengths, other head sizes, GQA, float16

Needs a Hopper GPU, torch with CUDA, and the wheel fa3-fwd.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cupy
import torch
from fa3_fwd_interface import flash_attn_func
from torch.nn.attention import SDPBackend, sdpa_kernel

import cukern as ck
from benchmarks.turns import median_seconds
from cukern._cuda.timing import DeviceTimer


class Shape(NamedTuple):
    head_size: int
    causal: bool
    tokens: int
    batches: int
    heads: int
    kv_heads: int
    dtype: str = "bfloat16"

    @property
    def flop(self) -> float:
        return 4 * self.batches * self.heads * self.tokens**2 * self.head_size / (2 if self.causal else 1)


GRID = [
    Shape(head_size, causal, tokens, 16384 // tokens, 2048 // head_size, 2048 // head_size)
    for head_size in (64, 128, 256)
    for causal in (False, True)
    for tokens in (1024, 4096, 16384)
]
OFF_GRID = [
    Shape(64, True, 777, 16, 12, 12),
    Shape(64, False, 3000, 4, 16, 16),
    Shape(80, False, 2048, 8, 16, 16),
    Shape(96, True, 4096, 4, 16, 16),
    Shape(128, False, 777, 16, 16, 16),
    Shape(128, True, 3000, 1, 32, 8),
    Shape(128, True, 8192, 2, 32, 8),
    Shape(128, True, 4096, 4, 16, 16, "float16"),
    Shape(192, False, 4096, 4, 8, 8),
    Shape(192, True, 4096, 4, 8, 8),
]


def contenders(shape: Shape) -> dict[str, Callable[[], Any]]:
    """Each gives its output as (batch, tokens, heads, head size), from the same random inputs."""
    q, k, v = (
        torch.randn(shape.batches, shape.tokens, heads, shape.head_size, device="cuda").to(getattr(torch, shape.dtype))
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads)
    )
    ours = [cupy.from_dlpack(x) for x in (q, k, v)]
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]

    def cudnn() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                *heads_first, is_causal=shape.causal, enable_gqa=shape.heads != shape.kv_heads
            ).transpose(1, 2)

    # With the LSE, which FA3 always writes.
    calls = {"cukern": lambda: ck.attention(*ours, causal=shape.causal, return_lse=True)[0], "cuDNN": cudnn}
    if shape.dtype == "bfloat16":  # all that the wheel is built for
        calls["FA3"] = lambda: flash_attn_func(q, k, v, causal=shape.causal)
    return calls


def check_agreement(calls: Mapping[str, Callable[[], Any]]) -> None:
    expected = calls["cuDNN"]().float()
    for name, call in calls.items():
        difference = float((torch.from_dlpack(call()).float() - expected).norm() / expected.norm())
        if not difference < 6e-3:
            raise SystemExit(f"{name} differs from cuDNN by {difference:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--off-grid", action="store_true")
    shapes = OFF_GRID if parser.parse_args().off_grid else GRID
    timer = DeviceTimer()
    print(f"{timer.gpu.name}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; TFLOP/s\n")
    print(
        "| Head size | Mask | Tokens | Batch | Heads | Dtype | cukern | FA3 | cuDNN | Ratio |"
        + "\n"
        + "|---" * 10
        + "|"
    )
    ratios = []
    for shape in shapes:
        calls = contenders(shape)
        check_agreement(calls)
        seconds = median_seconds(calls, timer)
        ratios.append(min(each for name, each in seconds.items() if name != "cukern") / seconds["cukern"])
        heads = shape.heads if shape.heads == shape.kv_heads else f"{shape.heads}/{shape.kv_heads}"
        rates = (f"{shape.flop / seconds[x] / 1e12:.0f}" if x in seconds else "-" for x in ("cukern", "FA3", "cuDNN"))
        cells = shape.head_size, "causal" if shape.causal else "none", shape.tokens, shape.batches, heads, shape.dtype
        print("|", " | ".join(map(str, (*cells, *rates, f"{ratios[-1]:.2f}"))), "|", flush=True)
    print(f"\nAgainst the faster peer: geometric mean {statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f}")


if __name__ == "__main__":
    main()
