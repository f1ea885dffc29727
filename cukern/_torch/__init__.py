"""What is behind cukern.torch: the only importer of torch and transformers."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError("cukern.torch needs PyTorch: pip install torch", name="torch") from None
