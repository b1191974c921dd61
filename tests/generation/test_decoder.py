import random

import pytest
import torch

from mamba2_megatron.errors import UserError
from mamba2_megatron.generation.decoder import Decoder
from mamba2_megatron.generation.sampling import Sampling
from mamba2_megatron.generation.stream import generate, stream_tokens
from mamba2_megatron.interop.load import empty_model
from tests.interop.models import greedy, random_tokens, scrambled

HYBRID = dict(pattern="M*-M", attn_conv=4, n_groups=2)


def decoded_and_expected(model, lengths, steps, piece=None, oracle=None):
    """The logits of each step after prompts of these lengths, and those of the full pass."""
    rows = [
        row[: n + steps] for row, n in zip(random_tokens(len(lengths), 600), lengths, strict=True)
    ]
    decoder, device = Decoder(model, len(rows), max(lengths) + steps), model.head_weight.device
    decoder.step(torch.ones(len(rows), dtype=torch.int64, device=device))  # prefill must undo it
    decoder.prefill([row[:-steps].tolist() for row in rows], piece)
    following = torch.stack([row[-steps:] for row in rows], dim=1).to(device)
    found = torch.stack([decoder.step(tokens) for tokens in following], dim=1)
    with torch.no_grad():
        return found.cpu(), torch.cat([(oracle or model)(row[None])[:, -steps:] for row in rows])


@pytest.mark.parametrize(
    ("lengths", "steps", "piece"),
    [([2], 5, None), ([9], 5, None), ([256], 3, 64), ([0], 40, None), ([70, 1, 0, 33], 18, 32)],
)
def test_decoding_equals_the_full_pass(lengths, steps, piece):
    model = scrambled(**HYBRID).double()
    torch.testing.assert_close(
        *decoded_and_expected(model, lengths, steps, piece), rtol=0, atol=1e-10
    )


@pytest.mark.parametrize("seed", range(12))
def test_for_any_architecture_prompts_and_pieces(seed):
    choose = random.Random(seed).choice
    model = scrambled(
        pattern="".join(choose("MM*-") for _ in range(3)),
        tie_embeddings=choose([True, False]),
        n_groups=choose([1, 2, 8]),
        d_conv=choose([2, 3, 4, 5]),
        attn_kv_heads=choose([1, 2, 4]),
        attn_conv=choose([0, 2, 4]),
        rotary_fraction=choose([0.0, 0.5, 1.0]),
        mlp=choose(["swiglu", "relu2"]),
    )
    lengths = [choose(range(12)) for _ in range(choose([1, 3]))]
    found, expected = decoded_and_expected(model, lengths, 18, choose([1, 2, 5, None]))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="for the interpreter")
def test_prefill_and_steps_hand_over_in_triton(monkeypatch):
    settings = dict(pattern="M*", attn_conv=4, head_dim=32, d_state=12)
    model, oracle = scrambled(**settings), scrambled(**settings).double()
    for op in ("decode", "ssd", "conv", "norm"):
        choose = lambda _, backend, like: like.dtype == torch.float32  # noqa: E731
        monkeypatch.setattr(f"mamba2_megatron.kernels.{op}.use_triton", choose)
    found, expected = decoded_and_expected(model, [20, 3], 2, 16, oracle)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-4)


def test_a_mamba_layer_takes_the_same_memory_for_any_length():
    decoders = [Decoder(scrambled(pattern="M-"), 1, capacity) for capacity in (1, 10**12)]
    short, long = (
        [t.shape for cache in decoder.caches if cache for t in cache.carried]
        for decoder in decoders
    )
    assert short == long


def test_each_row_ends_by_itself():
    model, prompts = scrambled(**HYBRID, tie_embeddings=False), [[5], [9, 8, 7, 6, 5, 4], [1, 2]]
    expected = [greedy(model, prompt, 20) for prompt in prompts]
    assert generate(model, prompts, 20) == expected
    end = expected[1][4]
    cut = [row[: row.index(end)] if end in row else row for row in expected]
    assert len({len(row) for row in cut}) > 1
    assert generate(model, prompts, 20, end_token=end) == cut


def test_tokens_come_before_the_end_and_from_the_tokenizers_range():
    stream = stream_tokens(scrambled(pattern="M"), [[1]], 10**12, Sampling(100.0), vocab_size=3)
    assert {next(stream)[0] for _ in range(30)} == {0, 1, 2}


def test_the_seed_decides_the_sample(monkeypatch):
    monkeypatch.setattr("mamba2_megatron.generation.stream.DRAWS", 4)
    model = scrambled(pattern="M")
    first, again, other = (generate(model, [[1], [1]], 8, Sampling(1e6, seed=s)) for s in (3, 3, 4))
    assert first == again != other
    assert first[0] != first[1] and first[0][:4] != first[0][4:]


@pytest.mark.parametrize("prompts", [[], [[]], [[1], [272]], [[-1]]])
def test_bad_prompts_are_refused(prompts):
    with pytest.raises(UserError):
        generate(scrambled(pattern="M"), prompts, 1)


@pytest.fixture(scope="module")
def on_gpu():
    """A bf16 model on the GPU, and the same weights in fp64 on the CPU."""
    sizes = dict(d_model=256, head_dim=64, d_state=128, attn_head_dim=64, tie_embeddings=False)
    oracle = scrambled(pattern="M*-M", attn_conv=4, **sizes).bfloat16().double()
    model = empty_model(oracle.config, "cuda", torch.bfloat16)
    model.load_state_dict(oracle.state_dict())
    return model, oracle


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[9], [300, 2, 0]])
def test_on_a_gpu_decoding_equals_the_full_pass(on_gpu, lengths):
    found, expected = decoded_and_expected(on_gpu[0], lengths, 40, 128, on_gpu[1])
    assert ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 0.05


@pytest.mark.gpu
@pytest.mark.parametrize("prompts", [[[3, 4, 5]], [[1], [9, 8, 7, 6, 5, 4], [1, 2]]])
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(1.0, 50, 0.9),
        Sampling(1.0, 0, 0.9),
        Sampling(1.0, min_p=0.1, repetition_penalty=1.5, suppress_tokens=(7,)),
    ],
)
def test_the_graph_chooses_what_single_launches_do(on_gpu, monkeypatch, prompts, sampling):
    monkeypatch.setattr("mamba2_megatron.generation.stream.DRAWS", 16)
    replayed = generate(on_gpu[0], prompts, 50, sampling)

    def one_by_one(step, device):
        return lambda: (step(), torch.cuda.synchronize())

    monkeypatch.setattr("mamba2_megatron.generation.stream._recorded", one_by_one)
    assert replayed == generate(on_gpu[0], prompts, 50, sampling)
    assert len(set(replayed[0])) > 3
