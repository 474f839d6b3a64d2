"""The rules in conftest.py that choose which tests run."""

from hashlib import sha1

import pytest

from tests.conftest import ON_EVERY_BACKEND, SLOW_PARTS, SYSTEM, sample_of
from tests.helpers import REPOSITORY


@pytest.mark.parametrize("path", [*ON_EVERY_BACKEND, *SYSTEM])
def test_a_path_that_is_listed_exists(path):
    assert (REPOSITORY / path).exists(), "Update the lists in tests/conftest.py."


def test_each_commit_runs_a_few_slow_tests_and_many_commits_run_them_all():
    tests = list(range(20 * SLOW_PARTS))
    samples = [sample_of(tests, sha1(bytes(n)).hexdigest()) for n in range(20 * SLOW_PARTS)]
    assert set(map(len, samples)) == {20}
    assert set().union(*samples) == set(tests)
