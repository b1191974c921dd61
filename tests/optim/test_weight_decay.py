import pytest

from mamba2_megatron.config.load import load_config
from mamba2_megatron.config.training import TRAINED_ROLES
from mamba2_megatron.errors import UserError
from mamba2_megatron.model.size import param_specs
from mamba2_megatron.optim.groups import assign_groups
from mamba2_megatron.parallel.param_spec import Role
from tests.optim.helpers import optim, spec
from tests.parallel.jobs import HYBRID


def undecayed(config):
    groups = assign_groups(param_specs(HYBRID), config)
    return {name for name, group in groups.items() if not group.weight_decay}


def test_only_the_recurrences_own_parameters_escape_weight_decay():
    assert undecayed(optim()) == {
        f"layers.{index}.mixer.{name}" for index in (0, 3) for name in ("A_log", "D", "dt_bias")
    }


def test_the_roles_that_decay_are_a_set_that_the_user_chooses():
    config = load_config(["optim.weight_decay_roles=[linear,convolution,embedding,linear]"]).optim
    assert config.weight_decay_roles == ["convolution", "embedding", "linear"]
    assert undecayed(config) == {part.name for part in param_specs(HYBRID) if len(part.shape) == 1}


def test_any_trained_role_can_be_named():
    assert set(TRAINED_ROLES) == {role for role in Role if spec("w", (1,), role).trainable}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optim.weight_decay_roles=[norms]", "must be one of bias, .* not 'norms'"),
        ("optim.weight_decay=0 optim.weight_decay_roles=[norm]", "roles has no effect"),
        ("optim.weight_decay=0.2 optim.weight_decay_roles=[]", "weight_decay has no effect"),
    ],
)
def test_roles_that_would_do_nothing_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(overrides.split()).for_ranks(1)
