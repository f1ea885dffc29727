"""Prints the tables of docs/quantization.md: each format's error on SmolLM2's weights and activations.

pip install torch transformers && python -m scripts.measure_quantization

It runs on the CPU, in a few minutes. The text is the project's licence, followed by the story in the demo.
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cukern as ck
from scripts.make_demo_activations import MODEL, TEXT

LICENCE_CHARACTERS = 3500
Scheme = tuple[str, tuple[int, int] | None]
SCHEMES: list[Scheme] = [
    ("int8", None),
    ("int8", (1, 128)),
    ("e4m3", None),
    ("e4m3", (1, 128)),
    ("e4m3", (128, 128)),
    ("e5m2", None),
    ("int4", (1, 32)),
    ("int4", (1, 128)),
]


def restored(x: Any, scheme: Scheme) -> Any:
    return torch.from_numpy(ck.dequantize(ck.quantize(x.numpy(), scheme[0], block=scheme[1]), np.float32))


def errors_cell(matrices: list[Any], scheme: Scheme) -> str:
    """The median and the worst of the matrices' errors. That of a matrix is the RMS of its rows' relative errors."""
    errors = [float((((restored(x, scheme) - x) ** 2).sum(1) / (x**2).sum(1)).mean()) ** 0.5 for x in matrices]
    return f"{statistics.median(errors):.1%} ({max(errors):.1%})"


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*columns: str) -> None:
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|")


class Subject:
    """The model, whose layers' products can be replaced. The embedding and the head stay as they are."""

    def __init__(self) -> None:
        licence = " ".join((Path(__file__).parent.parent / "LICENSE").read_text(encoding="utf-8").split())
        text = f"{licence[:LICENCE_CHARACTERS]}\n\n{TEXT}"
        self.ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
        self.layers = [each for each in self.model.model.layers.modules() if isinstance(each, torch.nn.Linear)]
        self.weights, self.activations = [layer.weight.data for layer in self.layers], list[Any]()
        self.exact = self.log_probabilities(self._recording)

    def _recording(self, x: Any, weight: Any) -> Any:
        self.activations.append(x)
        return x @ weight.T

    def log_probabilities(self, linear: Any) -> Any:
        for layer in self.layers:
            layer.forward = partial(lambda weight, x: linear(x[0], weight)[None], layer.weight.data)
        return self.model(self.ids).logits[0].log_softmax(-1)

    def effect(self, linear: Any) -> list[str]:
        got = self.log_probabilities(linear)
        divergence = float((self.exact.exp() * (self.exact - got)).sum(-1).mean())
        return [f"{divergence:.4f}", f"{float((got.argmax(-1) == self.exact.argmax(-1)).float().mean()):.1%}"]


def with_weights_in(scheme: Scheme, x: Any, weight: Any) -> Any:
    return x @ restored(weight, scheme).T


def in_fp8(x: Any, weight: Any) -> Any:
    return torch.from_numpy(ck.linear(x.numpy(), weight.numpy(), precision="fp8"))


def in_bfloat16(x: Any, weight: Any) -> Any:
    return (x.bfloat16().float() @ weight.bfloat16().float().T).bfloat16().float()


def main() -> None:
    subject = Subject()
    print(f"{MODEL}: {len(subject.layers)} matrices, {subject.ids.shape[1]} tokens")
    print_header("Format", "Block", "Weights", "Activations")
    for scheme in SCHEMES:
        cells = (errors_cell(matrices, scheme) for matrices in (subject.weights, subject.activations))
        print_row(scheme[0], scheme[1] or "row", *cells)
    print_header("Products", "KL divergence", "Same top token")
    print_row("bfloat16", *subject.effect(in_bfloat16))
    for scheme in SCHEMES:
        print_row(f"{scheme[0]} weights, {scheme[1] or 'row'}", *subject.effect(partial(with_weights_in, scheme)))
    print_row('`precision="fp8"`', *subject.effect(in_fp8))


if __name__ == "__main__":
    main()
