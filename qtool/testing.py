"""The conformance kit, for a plugin's own tests.

@pytest.mark.parametrize("check", checks("my-plugin"), ids=str)
def test_conforms(check):
    check.run()
"""

from qtool.conformance.check import Check
from qtool.conformance.kit import checks

__all__ = ["Check", "checks"]
