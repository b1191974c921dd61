import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from mamba2_megatron.data.prepare import encode
from tests.data.helpers import some_texts


@pytest.fixture
def no_processes(monkeypatch):
    """Workers as threads, for the many tests that are not about the pool: it starts slowly."""

    def threads(workers, _context, _initializer, arguments):
        monkeypatch.setattr(encode, "_encoder", arguments[0], raising=False)
        return ThreadPoolExecutor(workers)

    monkeypatch.setattr(encode, "ProcessPoolExecutor", threads)


@pytest.fixture(scope="session")
def bpe_folder(tmp_path_factory):
    """A small BPE, saved with the truncation, padding and start token that real ones can carry."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(some_texts(200), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    folder = tmp_path_factory.mktemp("tokenizers") / "small-bpe"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return folder
