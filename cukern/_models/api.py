"""ck.models.load and ck.models.from_config."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from cukern._base import DType, dtypes
from cukern._dispatch import checks, placement
from cukern._generate.api import checked_seed
from cukern._models import checkpoint, weights
from cukern._models.families import parse, uninitialised
from cukern._models.model import Model

_FORMATS = "int8", "int4", "e4m3", None


def load(
    name_or_folder: str | os.PathLike[str], *, dtype: Any = None, device: str | None = None, quantize: str | None = None
) -> Model:
    """Reads a Hugging Face checkpoint of GPT-2, Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE. It needs the `models` extra.

    Args:
        name_or_folder: a folder with config.json and safetensors files, or else a name on the hub, such as
            "HuggingFaceTB/SmolLM2-135M-Instruct".
        dtype: a float dtype, by default that of the checkpoint's embedding.
        device: "cpu" for NumPy arrays or "cuda" for the current GPU. None takes the GPU if there is one.
        quantize: "int8", "int4" or "e4m3" makes each of the layers' matrices a `ck.Quantized` as it is read. Such a
            model generates from less memory, but cannot be saved, and those matrices have no gradients. Quantised
            experts are slower than 16-bit ones, so quantise a mixture of experts only to make it fit.

    >>> import tempfile
    >>> config = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2, vocab_size=50)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ck.models.from_config(config, dtype="bfloat16", device="cpu").save(folder)
    ...     ck.models.load(folder, device="cpu")
    <Llama: 2 layers, 6,800 bfloat16 weights on the host>
    """
    dtype, gpu = None if dtype is None else _dtype(dtype), placement.named_device(device)
    return checkpoint.read(name_or_folder, dtype, gpu, checks.one_of("quantize", quantize, _FORMATS))


def from_config(
    config: Mapping[str, Any], *, dtype: Any, device: str | None, seed: int = 0, quantize: str | None = None
) -> Model:
    """A model with random weights, from a dict like Hugging Face's config.json. `model_type` is "llama" by default.

    `dtype`, `device` and `quantize` are as for `load`. A seed gives the same weights on the host and on a GPU, and in
    every dtype up to rounding.

    >>> config = dict(hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=2, vocab_size=50)
    >>> model = ck.models.from_config(config, dtype=np.float32, device="cpu")
    >>> model([1, 2, 3]).shape
    (3, 50)
    """
    seed, quantize = checked_seed(seed), checks.one_of("quantize", quantize, _FORMATS)
    parsed, dtype, gpu = parse(config), _dtype(dtype), placement.named_device(device)
    if gpu is None:
        weights.check_host_memory(parsed, dtype, quantize)
    model = uninitialised(parsed, dtype, gpu, quantize)
    weights.fill(model.params, parsed, dtype, weights.random_pieces(parsed, seed))
    return model


def _dtype(dtype: Any) -> DType:
    complaint = f"dtype must be float16, bfloat16, float32 or float64, got {dtype!r}"
    try:
        parsed: DType = np.dtype(dtypes.ml_dtypes().bfloat16 if str(dtype) == "bfloat16" else dtype)
    except TypeError:
        raise TypeError(complaint) from None
    if dtype is None or not (dtypes.float_name(parsed) and parsed.isnative):
        raise TypeError(complaint)
    return parsed
