"""Small models to convert and to generate from."""

import torch
import torch.nn.functional as F

from mamba2_megatron import save_model
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.model.language_model import LanguageModel

SMALL = dict(d_model=32, d_state=8, head_dim=8, attn_head_dim=8, attn_kv_heads=2, mlp_width=128)
TEXT = b"A state space model reads one token at a time, and keeps a state of one size. "


def config(**settings):
    return ModelConfig(**SMALL | settings)


@torch.no_grad()
def scrambled(**settings):
    """No weight keeps a value that could hide a mix-up, and states last for hundreds of tokens."""
    model, random = LanguageModel(config(**settings)), torch.Generator().manual_seed(1)
    for name, weight in model.named_parameters():
        weight += torch.randn(weight.shape, generator=random) * 0.5 * weight.shape[-1] ** -0.5
        if name.endswith("A_log"):
            weight -= 3
    for bias in model.buffers():
        bias += torch.randn(bias.shape, generator=random) * 0.1
    return model.eval()


def trained(**settings):
    """A scrambled model that has then begun to learn TEXT."""
    model, tokens = scrambled(**settings), torch.tensor([list(TEXT)])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(12):
        optimizer.zero_grad()
        F.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:]).backward()
        optimizer.step()
    return model


def save_checkpoint(model, folder):
    """As of a run on token files that name no tokenizer."""
    return save_model(model, folder, seq_len=64)


def random_tokens(*shape, vocab_size=256):
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(2))


@torch.no_grad()
def greedy(model, prompt, new_tokens):
    """By the full forward pass, once for each token."""
    tokens = list(prompt)
    for _ in range(new_tokens):
        tokens.append(int(model(torch.tensor([tokens]))[0, -1].argmax()))
    return tokens[len(prompt) :]


def assert_same_model(found, expected):
    assert found.config == expected.config
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
