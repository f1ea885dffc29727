"""A training step of ViT-S/16 as a notebook would write it, against torch eager: forward, backward and AdamW.

    python -m benchmarks.notebook_step

Both sides have bfloat16 parameters and start from the same ones. cukern's checks are on, and nothing is fused by
hand; torch has its SDPA and its default AdamW. Needs a GPU, and torch with CUDA.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import torch
from torch.nn import functional

import cukern as ck
from benchmarks.tables import Table
from benchmarks.wall_time import median_wall_seconds

DEVICE, BATCH, PIXELS, PATCH, CLASSES = "cuda", 64, 224, 16, 1000
LAYERS, WIDTH, HEADS = 12, 384, 6
SIDE = PIXELS // PATCH
TOKENS, HEAD_SIZE = SIDE**2 + 1, WIDTH // HEADS
LEARNING_RATE, COMPARED_STEPS = 3e-4, 3
Params = dict[str, Any]
Step = Callable[[], Any]  # gives the loss


def initial_params() -> Params:
    matrices = {"patch": (WIDTH, 3 * PATCH**2), "head": (CLASSES, WIDTH)}
    norms = ["norm"]
    for i in range(LAYERS):
        matrices |= {f"{i}.qkv": (3 * WIDTH, WIDTH), f"{i}.out": (WIDTH, WIDTH)}
        matrices |= {f"{i}.up": (4 * WIDTH, WIDTH), f"{i}.down": (WIDTH, 4 * WIDTH)}
        norms += [f"{i}.norm1", f"{i}.norm2"]
    with torch.device(DEVICE):
        params = {f"{name}.weight": 0.02 * torch.randn(shape) for name, shape in matrices.items()}
        params |= {f"{name}.weight": torch.ones(WIDTH) for name in norms}
        params |= {name.replace("weight", "bias"): torch.zeros(len(x)) for name, x in params.items()}
        params |= {"class": 0.02 * torch.randn(1, 1, WIDTH), "positions": 0.02 * torch.randn(TOKENS, WIDTH)}
    return {name: x.bfloat16() for name, x in params.items()}


def our_loss(params: Params, images: Any, labels: Any) -> Any:
    def linear(x: Any, name: str) -> Any:
        return ck.linear(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return ck.layer_norm(x, params[f"{name}.weight"], params[f"{name}.bias"])

    patches = ck.transpose(ck.reshape(images, (BATCH, 3, SIDE, PATCH, SIDE, PATCH)), (0, 2, 4, 1, 3, 5))
    x = linear(ck.reshape(patches, (BATCH, SIDE**2, -1)), "patch")
    x = ck.concatenate([ck.repeat(params["class"], BATCH, axis=0), x], axis=1) + params["positions"]
    for i in range(LAYERS):
        qkv = linear(norm(x, f"{i}.norm1"), f"{i}.qkv").reshape(BATCH, TOKENS, 3 * HEADS, HEAD_SIZE)
        q, k, v = ck.split(qkv, 3, axis=2)
        attended: Any = ck.attention(q, k, v)
        x = x + linear(attended.reshape(BATCH, TOKENS, WIDTH), f"{i}.out")
        x = x + linear(ck.gelu(linear(norm(x, f"{i}.norm2"), f"{i}.up")), f"{i}.down")
    return ck.cross_entropy(linear(norm(x[:, 0], "norm"), "head"), labels)


def their_loss(params: Params, images: Any, labels: Any) -> Any:
    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, (WIDTH,), params[f"{name}.weight"], params[f"{name}.bias"])

    patches = images.view(BATCH, 3, SIDE, PATCH, SIDE, PATCH).permute(0, 2, 4, 1, 3, 5)
    x = linear(patches.reshape(BATCH, SIDE**2, -1), "patch")
    x = torch.cat([params["class"].expand(BATCH, -1, -1), x], 1) + params["positions"]
    for i in range(LAYERS):
        qkv = linear(norm(x, f"{i}.norm1"), f"{i}.qkv").view(BATCH, TOKENS, 3 * HEADS, HEAD_SIZE)
        q, k, v = (each.transpose(1, 2) for each in qkv.chunk(3, 2))
        x = x + linear(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2), f"{i}.out")
        x = x + linear(functional.gelu(linear(norm(x, f"{i}.norm2"), f"{i}.up")), f"{i}.down")
    return functional.cross_entropy(linear(norm(x[:, 0], "norm"), "head").float(), labels)


def our_step(initial: Params, batch: tuple[Any, Any], *, captured: bool) -> Step:
    params = {name: cupy.from_dlpack(x).copy() for name, x in initial.items()}
    optimizer = ck.optim.AdamW(params, lr=LEARNING_RATE)

    def step(images: Any, labels: Any) -> Any:
        loss, grads = ck.value_and_grad(our_loss)(params, images, labels)
        optimizer.step(grads)
        return loss

    return partial(ck.capture(step) if captured else step, *(cupy.from_dlpack(x).copy() for x in batch))


def their_step(initial: Params, batch: tuple[Any, Any]) -> Step:
    params = {name: x.clone().requires_grad_() for name, x in initial.items()}
    optimizer = torch.optim.AdamW(params.values(), lr=LEARNING_RATE)

    def step() -> Any:
        loss = their_loss(params, *batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def check_losses(steps: dict[str, Step]) -> None:
    """The first losses agree only roughly, since torch rounds its updates to bfloat16 and cukern does not."""
    losses = {name: [float(step()) for _ in range(COMPARED_STEPS)] for name, step in steps.items()}
    expected = losses["torch eager"]
    tolerance = max(0.2 * (max(expected) - min(expected)), 0.02)
    for name, each in losses.items():
        if not all(abs(x - y) < tolerance for x, y in zip(each, expected, strict=True)):
            raise SystemExit(f"{name} has the losses {each}, but torch has {expected}")


def main() -> None:
    table = Table("Contender", "ms", "Ratio")
    torch.manual_seed(0)
    initial = initial_params()
    images = torch.randn(BATCH, 3, PIXELS, PIXELS, dtype=torch.bfloat16, device=DEVICE)
    batch = images, torch.randint(CLASSES, (BATCH,), device=DEVICE)
    steps = {
        "cukern": our_step(initial, batch, captured=False),
        "cukern under `ck.capture`": our_step(initial, batch, captured=True),
        "torch eager": their_step(initial, batch),
    }
    check_losses(steps)
    seconds = median_wall_seconds(steps, rounds=7, burst=5)
    for name, each in seconds.items():
        table.row(name, f"{each * 1e3:.1f}", f"{seconds['torch eager'] / each:.2f}")
    table.finish()


if __name__ == "__main__":
    main()
