"""GPT-2 and Llama language models, from Hugging Face checkpoints or with random weights."""

from cukern._models.api import from_config, load

__all__ = ["from_config", "load"]
