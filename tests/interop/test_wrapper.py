"""Fine-tuning a wrapper export works as it does on one of transformers' own classes."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from mamba2_megatron import load_model
from tests.interop.models import random_tokens, scrambled

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("private_module_cache")]
TOKENS = random_tokens(2, 12)


def wrapper(exported, tied):
    folder = exported(scrambled(pattern="M*", attn_conv=2, tie_embeddings=tied))
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


@pytest.mark.parametrize(
    ("tied", "targets"), [(True, ["embedding"]), (False, ["embedding", "lm_head", "in_proj"])]
)
def test_lora_trains_and_merges(exported, tmp_path, tied, targets):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets)
    model = peft.get_peft_model(wrapper(exported, tied), settings)
    adapters = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.Adam(adapters, lr=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] and all(weight.grad.any() for weight in adapters)
    assert model.generate(input_ids=TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 14)
    model.save_pretrained(tmp_path / "adapters")
    if not tied:  # merging into a tied embedding changes the head too, in any class
        expected = model(TOKENS).logits
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        found = load_model(tmp_path / "merged")(TOKENS)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def test_prompt_tuning_trains(exported):
    peft = pytest.importorskip("peft")
    settings = peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, num_attention_heads=1
    )
    model = peft.get_peft_model(wrapper(exported, True), settings)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("mean_resizing", [True, False])
def test_resizing_keeps_the_old_rows_and_survives_saving(exported, tmp_path, tied, mean_resizing):
    model = wrapper(exported, tied)
    before = model(TOKENS).logits
    table = model.resize_token_embeddings(290, pad_to_multiple_of=16, mean_resizing=mean_resizing)
    assert table.weight.shape[0] == model.config.vocab_size == 304
    assert table.weight[272:].std() < 0.1
    torch.testing.assert_close(model(TOKENS).logits[..., :272], before)
    new = TOKENS % 32 + 272
    model.save_pretrained(tmp_path / "resized")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "resized", trust_remote_code=True)
    torch.testing.assert_close(again(new).logits, model(new).logits)
    torch.testing.assert_close(load_model(tmp_path / "resized")(new), model(new).logits)
