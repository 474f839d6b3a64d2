import os

import pytest

from tests.promises.json_keys import ARGUMENTS, json_keys
from tests.promises.surface import recorded


def test_every_command_that_has_the_flag_is_run():
    with_the_flag = {line for line in recorded() if line.endswith(" --json = False")}
    assert with_the_flag == {f"command qtool {name} --json = False" for name in ARGUMENTS}


@pytest.mark.skipif(
    os.environ["KERAS_BACKEND"] != "tensorflow", reason="exporting needs TensorFlow"
)
def test_the_commands_print_exactly_the_recorded_keys():
    printed, promised = json_keys(), recorded(of_json=True)
    assert sorted(promised - printed) == []
    assert sorted(printed - promised) == [], "If meant: python -m tests.promises.json_keys"
