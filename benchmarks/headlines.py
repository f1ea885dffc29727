"""The README's figures, which are taken from the tables of docs/performance.md."""

import re
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from benchmarks import page


class Headline(NamedTuple):
    what: str
    peers: str
    is_charted: bool = True


# By the benchmark's name.
HEADLINES = {
    "attention": Headline("Attention forward", "FlashAttention-3, cuDNN"),
    "attention_backward": Headline("Attention backward", "cuDNN"),
    "attention_functions": Headline("Score and mask functions, both passes", "FlexAttention"),
    "attention_dropout": Headline("Attention with dropout, both passes", "FlashAttention-2, cuDNN"),
    "attention_serving": Headline("Paged prompts, MLA and masked steps", "FlashAttention-3, cuDNN"),
    "attention_int8": Headline("8-bit attention on 16,384 tokens", "FlashAttention-3 in FP8"),
    "attention_float32": Headline("float32 attention, both passes", "torch", is_charted=False),
    "attention_sm80": Headline("Attention built for sm_80, both passes", "FlashAttention-2", is_charted=False),
    "attention_sm86": Headline("Attention built for sm_86, both passes", "FlashAttention-2", is_charted=False),
    "decode": Headline("Decoding", "FlashAttention-3, cuDNN"),
    "gemm": Headline("Large matrix products", "cuBLAS"),
    "gemm_mid_size": Headline("Matrix products of 48 to 640 rows", "cuBLAS", is_charted=False),
    "gemm_fp8": Headline("FP8 products", "DeepGEMM, cuBLAS"),
    "quantized_weights": Headline("1 to 64 rows times int4 weights", "torch's int4, cuBLAS"),
    "experts": Headline("Grouped products and their gradients", "`torch._grouped_mm`"),
    "operators": Headline("Operators", "torch eager, `torch.compile`"),
    "fusion": Headline("Three fused formulas, both passes", "`torch.compile`"),
    "fusion_off_grid": Headline("Eight more formulas and shapes", "`torch.compile`", is_charted=False),
    "sorting": Headline("Sorts, top-k and running sums", "torch eager", is_charted=False),
    "host": Headline("Host time of small calls", "torch eager", is_charted=False),
}
_SUMMARY = re.compile(r"\*\*([\d.]+)\*\*[^*(]*\(worst ([\d.]+)\)")  # as `Table.finish` prints it


def cards(regions: Mapping[str, str]) -> str:
    found = {
        card for name in HEADLINES for card in re.findall(r"^Measured on (.+?)(?:[,.]| under )", regions[name], re.M)
    }
    return " or ".join(sorted(found))


def summary(regions: Mapping[str, str]) -> str:
    """The text of the README's region."""
    lines = [f"| What, on an {cards(regions)} | Peers | Geometric mean | Worst |", "|---|---|---|---|"]
    for name, headline in HEADLINES.items():
        if not (groups := _SUMMARY.findall(regions[name])):
            raise ValueError(f"the README needs a geometric mean from the table {name}, which has none")
        mean = statistics.geometric_mean(float(mean) for mean, _ in groups)
        lines.append(f"| {headline.what} | {headline.peers} | {mean:.2f} | {min(float(x) for _, x in groups):.2f} |")

    def cell(name: str, column: str, start: str) -> str:
        """From the first row that starts as the pattern says."""
        header, *rows = page.rows(regions[name])
        for row in rows:
            if re.match(start, "; ".join(row)):
                return row[header.index(column)]
        raise ValueError(f"the README needs a row like '{start}' from the table {name}, which has none")

    def generation(column: str, batch: int) -> str:
        return cell("generation", column, rf"bfloat16; {batch}; \w+ \(auto\)")

    step, llama = (cell(name, "Ratio", "cukern under `ck.capture`") for name in ("training", "training_llama"))
    experts = cell("experts_layers", "Ratio", "`moe`.*forward and backward")
    cache = cell("decode_quantized", "Ratio, int8", "32 x 4096")
    one, eight, many = (f"{int(generation('Tokens/s', batch)):,}" for batch in (1, 8, 64))
    lines += [
        "",
        f"- A captured training step of GPT-2 is {step} times as fast as `torch.compile` with CUDA graphs. That of"
        f" Llama 3.2 1B is {llama} times as fast as transformers with compiled layers.",
        f"- A mixture of experts, forward and backward, is {experts} times as fast as eager torch.",
        f"- Decoding 32 x 4,096 keys from an int8 KV cache is {cache} times as fast as from bfloat16.",
        f"- A Llama of 1.2 billion weights generates {one} tokens a second for one prompt, which is"
        f" {generation('Share', 1)} of the copy bandwidth. It generates {eight} for 8 prompts, and {many} for 64.",
    ]
    return "\n".join(lines)
