"""A small tokenizer of each kind, and real ones from the hub."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from mamba2_megatron.data.tokenizer_folder import fetch_tokenizer
from mamba2_megatron.errors import UserError

KINDS = ["byte_level", "byte_fallback", "unigram", "word_piece"]
SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "<|turn|>"]  # ids 0 to 4, in the model's vocabulary too
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
LETTERS = list("abcdefghijklmnopqrstuvwxyzA<>/|:.,'")
WORDS = ["state", "station", "tion", "the", "a"]


def _bpe(alphabet, space, **options):
    """With merges that build WORDS, and that would also build "</s>"."""
    merges = []
    for word in [*(space + word for word in WORDS), "</s>"]:
        merges += [(word[:end], word[end]) for end in range(1, len(word))]
    merges = list(dict.fromkeys(merges))
    tokens = dict.fromkeys([*SPECIAL, *alphabet, *map("".join, merges)])
    return Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges, **options))


def _build(kind):
    if kind == "byte_level":
        tokenizer = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ", ignore_merges=True)
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
    elif kind == "byte_fallback":  # as Llama 2's
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *LETTERS]
        tokenizer = _bpe(alphabet, "▁", unk_token="<unk>", byte_fallback=True)
        spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(spaces)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    elif kind == "unigram":  # as T5's
        pieces = ["▁", *LETTERS, *("▁" + word for word in WORDS), "▁."]
        vocab = [(token, 0.0) for token in SPECIAL] + [(piece, -5.0) for piece in pieces]
        tokenizer = Tokenizer(models.Unigram(vocab, unk_id=0))
        tokenizer.normalizer = normalizers.NFKC()
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
    else:
        tokens = dict.fromkeys([*SPECIAL, *LETTERS, *("##" + c for c in LETTERS), *WORDS])
        vocab = {token: index for index, token in enumerate(tokens)}
        tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="<unk>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<think>"])  # added, but not special
    return tokenizer


def save_tokenizer(folder, kind="byte_fallback", around="<s> $A", generation=None, **config):
    tokenizer = _build(kind)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=around, special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    named = dict(bos_token="<s>", eos_token="</s>", pad_token="<pad>", unk_token="<unk>")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **named, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def from_hub(name, *others):
    try:
        return fetch_tokenizer(name, *others)
    except UserError as error:
        pytest.skip(str(error))
