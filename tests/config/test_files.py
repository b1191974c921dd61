"""A user's own YAML files."""

import re

import pytest

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.model import ModelConfig
from mamba2_megatron.errors import UserError

SEVEN_STEPS = "train:\n  steps: 7\n"


def test_a_users_file_replaces_ours_at_any_depth_and_through_links(write, tmp_path):
    my = write("experiment/heads/multi_query.yaml", SEVEN_STEPS)
    config = load_config(["experiment=heads/multi_query"], my)
    assert (config.train.steps, config.model.ablation.heads) == (7, "multi_value")

    (my / "experiment/heads").rename(tmp_path / "elsewhere")
    (my / "experiment/heads").symlink_to(tmp_path / "elsewhere")
    (my / "experiment/heads/again").symlink_to(".")
    assert load_config(["experiment=heads/multi_query"], my).train.steps == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("experiment/a.yaml", "optim.lr: 0.5\n", "indent them:\n  optim:\n    lr: 0.5"),
        ("experiment/a.yaml", "run:\n  wandb.project: x\n", "a.yaml has the key wandb.project"),
        ("experiment/a.yaml", SEVEN_STEPS + "  steps: 8\n", "duplicate key steps"),
        ("experiment/a.yaml", SEVEN_STEPS + "train:\n  seed: 1\n", "duplicate key train"),
        ("experiment/a.yaml", "hydra:\n  run:\n    dir: x\n", "no setting hydra.run.dir"),
        ("experiment/a.yaml", "train:\nsteps: 7\n", "a.yaml: train is a group. Indent"),
        ("experiment/a.yaml", "model: tiny\n", "`defaults: [override /model: tiny]`"),
        ("experiment/a.yaml", "\n", "a.yaml must hold settings"),
        ("experiment/a.yaml", "- train\n", "a.yaml must hold settings"),
        ("experiment/a.yaml", SEVEN_STEPS.encode("utf-16"), "a.yaml is not UTF-8"),
        ("data/unused.yaml", "# café\n".encode("latin-1"), "unused.yaml is not UTF-8"),
        ("experiment/a.yml", SEVEN_STEPS, "are both experiment/a"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_cause(write, name, text, message):
    write("experiment/a.yaml", SEVEN_STEPS)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(["experiment=a"], write(name, text))


def test_files_that_are_never_read_are_reported(write, warnings):
    with pytest.raises(UserError, match="Put each in its group's folder"):
        load_config([], write("config.yaml", SEVEN_STEPS))
    load_config(["experiment=pile_130m"], write("experiments/pile_130m.yaml", SEVEN_STEPS))
    assert [line.split()[:2] for line in warnings[:1]] == [["No", "file"]]
    assert "config.yaml is not read" in warnings[1]


def test_an_initial_model_does_not_silently_replace_the_model_of_a_file(write):
    my = write("experiment/a.yaml", "model:\n  d_state: 8\ntrain:\n  init_from: x\n")
    with pytest.raises(UserError, match=r"model\.d_state is 8, but train\.init_from=x has 128"):
        load_config(["experiment=a"], my, ModelConfig())
    assert load_config(["experiment=a"], my, ModelConfig(d_state=8)).model.head_dim == 64
