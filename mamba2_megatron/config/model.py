"""The `model` settings: the function that is trained, whatever the layout."""

from dataclasses import dataclass


@dataclass
class ModelConfig:
    pattern: str = "MMMM"
    vocab_size: int = 272
    d_model: int = 64
    d_state: int = 16
    head_dim: int = 16
    n_groups: int = 1
