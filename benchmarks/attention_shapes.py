"""What the attention benchmarks share: their shapes, and torch's backends."""

from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

COLUMNS = "Head size", "Mask", "Tokens", "Batch", "Heads"
IMPLIED = "Batch", "Heads"  # on the grid, by the other columns
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "Efficient": SDPBackend.EFFICIENT_ATTENTION,
    "FA2": SDPBackend.FLASH_ATTENTION,
}


class Shape(NamedTuple):
    head_size: int
    causal: bool
    tokens: int
    batches: int
    heads: int
    kv_heads: int
    dtype: str = "bfloat16"

    def inputs(self) -> list[Any]:
        """Random q, k and v, as torch tensors of (batch, tokens, heads, head size)."""
        dtype = getattr(torch, self.dtype)
        return [
            torch.randn(self.batches, self.tokens, heads, self.head_size, device="cuda", dtype=dtype)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        ]

    @property
    def cells(self) -> tuple[Any, ...]:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        head_size = f"{self.head_size}, float16" if self.dtype == "float16" else self.head_size
        return head_size, "causal" if self.causal else "none", self.tokens, self.batches, heads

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
    Shape(128, True, 131072, 1, 2, 2),
    Shape(128, True, 4096, 4, 16, 16, "float16"),
    Shape(192, False, 4096, 4, 8, 8),
    Shape(192, True, 4096, 4, 8, 8),
]


def sdpa(backend: str, q: Any, k: Any, v: Any, **options: Any) -> Any:
    """torch's attention, in cukern's layout."""
    with sdpa_kernel(BACKENDS[backend]):
        return torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), enable_gqa=q.shape[2] != k.shape[2], **options
        ).transpose(1, 2)
