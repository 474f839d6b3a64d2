from pathlib import Path

import pytest

from qtool.testing import checks


@pytest.mark.parametrize("check", checks(Path(__file__).parents[1]), ids=str)
def test_conforms(check):
    check.run()
