"""cukern's attention for PyTorch and transformers. `import cukern` does not load this module, or torch."""

from cukern._torch.models import register
from cukern._torch.sdpa import scaled_dot_product_attention

__all__ = ["register", "scaled_dot_product_attention"]
