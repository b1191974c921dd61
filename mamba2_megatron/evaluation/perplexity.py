"""Perplexity on token files, cut into samples as the trainer's validation cuts them."""

from dataclasses import replace

import torch
from tqdm import tqdm

from mamba2_megatron.config.data import DataConfig
from mamba2_megatron.data.model_tokenizer import disagreement
from mamba2_megatron.data.samples import Samples
from mamba2_megatron.data.token_files import open_corpus
from mamba2_megatron.data.tokenizer import TokenizerRecord
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.language_model import LanguageModel


def open_samples(
    prefix: str, settings: DataConfig, vocab_size: int, tokenizer: TokenizerRecord | None
) -> Samples:
    corpus = open_corpus(prefix)
    if tokenizer and corpus.tokenizer and (how := disagreement(tokenizer, corpus.tokenizer)):
        raise UserError(
            f"{prefix} was made with the tokenizer {corpus.tokenizer.name}, which does not suit "
            f"the model: it {how}. Prepare the text again with the model's tokenizer."
        )
    seq_len = max(1, min(settings.seq_len, corpus.token_count - 1))
    return Samples(corpus, replace(settings, seq_len=seq_len), vocab_size)


@torch.no_grad()
def perplexity(
    model: LanguageModel, samples: Samples, batch_size: int, limit: int | None = None
) -> dict[str, float]:
    """Over all the samples, or `limit` of them from a fixed shuffle."""
    device, count = model.head_weight.device, min(len(samples), limit or len(samples))
    total = torch.zeros((), dtype=torch.float64, device=device)
    for start in tqdm(range(0, count, batch_size), samples.corpus.name, disable=None, leave=False):
        batch = samples.read(range(start, min(start + batch_size, count)))
        tokens = batch.tokens.to(device)
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        hidden = model.run_layers(model.embed(inputs), model.context(batch.documents, device))
        weights = torch.ones(targets.shape, device=device)
        total += model.cross_entropy(hidden, targets, weights).cross_entropy
    seq_len = samples.config.seq_len
    loss = total / (count * seq_len)
    return {
        "loss": loss.item(),
        "perplexity": loss.exp().item(),
        "tokens": count * seq_len,
        "seq_len": seq_len,
    }
