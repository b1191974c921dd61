"""A launcher like Megatron-LM's pretrain_hybrid.py, which its wheel lacks. It learns to count."""

import torch
from megatron.core.datasets import utils
from megatron.core.enums import ModelType
from megatron.training import argument_utils, get_args, pretrain
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config


def datasets(samples, vp_stage=None):
    counting = (torch.arange(samples[0])[:, None] + torch.arange(get_args().seq_length + 1)) % 50
    return torch.utils.data.TensorDataset(counting), None, None


def forward_step(batches, model):
    tokens = next(batches)[0].cuda()

    def loss(each):
        total, count = each.sum(), torch.tensor(each.numel(), dtype=torch.int32).cuda()
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    return model(tokens[:, :-1], None, None, labels=tokens[:, 1:]), loss


def main():
    utils.compile_helpers = lambda: None  # the wheel has them built, and no Makefile
    datasets.is_distributed = True  # every rank builds its own
    args = parse_and_validate_args()
    model = argument_utils.hybrid_config_from_args(args, vocab_size_from_tokenizer=True)
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    main()
