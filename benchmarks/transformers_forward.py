"""The wall time of bfloat16 forward passes in transformers, with attn_implementation "cukern" and "sdpa".

    python -m benchmarks.transformers_forward [PART_OF_A_NAME ...]

The models have random weights. Needs a GPU, torch with CUDA, and transformers 5.
"""

import argparse
import copy
from functools import partial
from typing import Any

import torch
import transformers

import cukern.torch
from benchmarks.agreement import assert_agree
from benchmarks.tables import Table, minor_version
from benchmarks.wall_time import median_wall_seconds

DEVICE, BATCH, TOKENS = "cuda", 16, 128


def cases() -> dict[str, tuple[Any, dict[str, Any]]]:
    """Each model's config and inputs. Text comes with an attention mask, as it does from a tokenizer."""
    with torch.device(DEVICE):
        ids = torch.randint(1000, 2000, (BATCH, TOKENS))
        text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        padding = (torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS, (BATCH, 1))).long()
        images = torch.randn(BATCH, 3, 224, 224, dtype=torch.bfloat16)
        audio = torch.randn(BATCH // 4, 80, 3000, dtype=torch.bfloat16)
    return {
        "BERT-base": (transformers.BertConfig(), text),
        "BERT-base, padded": (transformers.BertConfig(), text | {"attention_mask": padding}),
        "ViT-B/16": (transformers.ViTConfig(), {"pixel_values": images}),
        "GPT-2": (transformers.GPT2Config(), text),
        "T5-small": (transformers.T5Config(), text | {"decoder_input_ids": ids}),
        "Whisper-tiny": (
            transformers.WhisperConfig(),
            {"input_features": audio, "decoder_input_ids": ids[: len(audio)]},
        ),
    }


def build(config: Any, attention: str) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=attention)
    return model.to(torch.bfloat16).eval()


def compare(table: Table, name: str, config: Any, inputs: dict[str, Any]) -> None:
    models = {attention: build(config, attention) for attention in ("sdpa", "cukern")}
    calls = {attention: partial(model, **inputs) for attention, model in models.items()}
    with torch.no_grad():
        wanted, got = (call().last_hidden_state.float() for call in calls.values())
        assert_agree(name, got, wanted, overall=5e-2, in_a_tile=1e-1)
        theirs, ours = median_wall_seconds(calls, rounds=61, burst=1).values()
    table.row(name, f"{ours * 1e3:.2f}", f"{theirs * 1e3:.2f}", f"{theirs / ours:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[""], help="only the models whose names contain one of these")
    names = parser.parse_args().names
    cukern.torch.register()
    torch.manual_seed(0)
    table = Table("Model", '`"cukern"`', '`"sdpa"`', "Ratio")
    for name, case in cases().items():
        if any(part in name for part in names):
            compare(table, name, *case)
    table.finish(f"transformers is version {minor_version(transformers.__version__)}.")


if __name__ == "__main__":
    main()
