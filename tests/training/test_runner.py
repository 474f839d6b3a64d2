"""Learning in the background. `test_overlap.py` has the overlapped mode."""

import threading

import pytest

from qtool.training import runner
from tests.helpers import advance, make_loop


@pytest.fixture
def loop():
    return make_loop({"network.kind": "linear"})


@pytest.mark.every_backend
def test_acting_does_not_wait_for_learning_and_late_updates_are_skipped(loop, monkeypatch):
    monkeypatch.setattr(runner, "MAX_DELAY_SECONDS", 0)
    is_free = threading.Event()
    with loop.runner.in_the_background():
        loop.runner.submit(is_free.wait, 60)
        advance(loop, 210)
        assert len(loop.trainer.replay.ring) == 0
        is_free.set()
    assert len(loop.trainer.replay.ring) == 210
    assert (loop.progress.updates, loop.metrics()["skipped_updates"]) == (0, 80)
    advance(loop, 226)
    assert loop.progress.updates == 8


def test_jobs_keep_their_order_and_an_error_reaches_the_caller(loop):
    done = []

    def work():
        with loop.runner.in_the_background():
            for number in range(50):
                loop.runner.submit(done.append, number)
            loop.runner.submit(int, "no number")
            loop.runner.submit(done.append, "after it")

    with pytest.raises(ValueError, match="no number"):
        work()
    assert done == list(range(50))
    assert not loop.recover([0]), "steps may be missing from the replay buffer"


def test_a_request_to_stop_does_not_hide_a_failed_job(loop):
    def work():
        with loop.runner.in_the_background():
            loop.runner.submit(int, "no number")
            raise InterruptedError

    with pytest.raises(ValueError, match="no number"):
        work()
