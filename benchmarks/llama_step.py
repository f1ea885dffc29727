"""A training step at Llama-3.2-1B's shape against transformers: forward, backward and AdamW on 4 x 2048 tokens.

    python -m benchmarks.llama_step

Both sides compute in bfloat16 with float32 master weights, from the same weights and tokens. torch has each layer and
the loss compiled, cuDNN's attention and fused AdamW. Ours runs under `ck.checks(False)`. The contenders run one after
another, since their weights and optimizers would not fit together. Needs a GPU with 60 GiB, torch with CUDA, and
transformers 5.
"""

import argparse
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import cukern as ck
from benchmarks.model_shapes import LLAMA_3_2_1B
from benchmarks.tables import Table, minor_version
from benchmarks.training import ADAMW, Step, bytes_in_use, check_losses, first_losses, milliseconds, zipf_batch

BATCH, CONTEXT = 4, 2048
PEER = "transformers, with compiled layers and loss"


def our_step(model: Any, batch: tuple[Any, Any], *, captured: bool) -> Step:
    optimizer = ck.optim.AdamW(model.params, **ADAMW)

    def step(ids: Any, targets: Any) -> Any:
        with ck.checks(False):
            loss, grads = ck.value_and_grad(model.loss)(model.params, ids, targets)
            optimizer.step(grads)
        return loss

    return partial(ck.capture(step) if captured else step, *batch)


def head_loss(hidden: Any, embedding: Any, targets: Any) -> Any:
    return functional.cross_entropy(functional.linear(hidden, embedding).flatten(0, 1), targets.flatten())


def their_step(config: Mapping[str, Any], params: Mapping[str, Any], batch: tuple[Any, Any]) -> Step:
    ids, targets = map(torch.from_dlpack, batch)
    options = {"attn_implementation": "sdpa", "max_position_embeddings": 2**17}
    with ids.device:
        model = transformers.LlamaModel(transformers.AutoConfig.for_model(**config, **options))
    model.load_state_dict({name.removeprefix("model."): torch.from_dlpack(x) for name, x in params.items()})
    for layer in model.layers:
        layer.compile(dynamic=False)
    loss_of = torch.compile(head_loss, dynamic=False)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)

    def step() -> Any:
        with torch.autocast(ids.device.type, torch.bfloat16), sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            loss = loss_of(model(ids, use_cache=False).last_hidden_state, model.embed_tokens.weight, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=LLAMA_3_2_1B["num_hidden_layers"])
    config = LLAMA_3_2_1B | {"num_hidden_layers": parser.parse_args().layers}
    table = Table("Contender", "ms", "Tokens/s", "Ratio")
    batch = zipf_batch(config["vocab_size"], BATCH, CONTEXT)
    new_model = partial(ck.models.from_config, config, dtype=ck.bfloat16, device="cuda")  # always the same weights
    makers: dict[str, Callable[[], Step]] = {
        "cukern under `ck.capture`": lambda: our_step(new_model(), batch, captured=True),
        "cukern, not captured": lambda: our_step(new_model(), batch, captured=False),
        PEER: lambda: their_step(config, new_model().params, batch),
    }
    losses: dict[str, list[float]] = {}
    medians = {}
    for name, make in makers.items():
        steps = {name: make()}
        losses |= first_losses(steps)
        medians[name] = statistics.median(milliseconds(steps)[name])
        steps.clear()
        bytes_in_use(after_emptying_caches=True)
    check_losses(losses)
    for name, each in medians.items():
        table.row(name, f"{each:.1f}", f"{BATCH * CONTEXT / each * 1e3:.0f}", f"{medians[PEER] / each:.2f}")
    table.finish(f"transformers is version {minor_version(transformers.__version__)}.")


if __name__ == "__main__":
    main()
