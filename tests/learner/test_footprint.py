"""A network or a batch that cannot fit in memory is refused before it is allocated."""

import keras
import pytest

from qtool import InputError
from qtool.learner import assembly
from tests.helpers import OWN_PARTS, QUICK, make_loop


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network.hidden": [4, 16_384, 16_384]}, "The network has 268,5.* weights"),
        ({"network.kind": f"{OWN_PARTS}:plain", "network.width": 10**12}, "The network has"),
        ({"network.hidden": [16_384], "train.batch_size": 65_536}, "train.batch_size = 65,536"),
    ],
)
def test_what_exceeds_the_memory_is_refused(monkeypatch, overrides, message):
    monkeypatch.setattr(assembly, "memory_limit", lambda: 10**9)
    add_weight = keras.Layer.add_weight
    with pytest.raises(InputError, match=message):
        make_loop(overrides)
    assert keras.Layer.add_weight is add_weight


def test_check_refuses_a_network_that_no_checkpoint_can_hold(cli):
    result = cli("check", QUICK, "--set", f"network.hidden={[16_384] * 64}")
    assert result.exit_code == 2
    assert "network.hidden makes over" in result.output
