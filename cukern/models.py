"""Language models: GPT-2, Llama, Mistral and the Qwens, from Hugging Face checkpoints or with random weights."""

from cukern._models.api import from_config, load

__all__ = ["from_config", "load"]
