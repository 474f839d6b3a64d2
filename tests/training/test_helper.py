import threading

import pytest

from qtool.training import helper
from tests.helpers import advance, make_loop


def test_playing_does_not_wait_for_learning_and_what_is_overdue_is_skipped(monkeypatch):
    monkeypatch.setattr(helper, "BEHIND_SECONDS", 0)
    loop, is_free = make_loop({"network.kind": "linear"}), threading.Event()
    with loop.helper.in_the_background():
        loop.helper.do(is_free.wait, 60)
        advance(loop, 210)
        assert len(loop.learning.replay.ring) == 0
        is_free.set()
    assert len(loop.learning.replay.ring) == 210
    assert (loop.progress.updates, loop.metrics()["skipped_updates"]) == (0, 80)
    advance(loop, 226)
    assert loop.progress.updates == 8


def test_jobs_keep_their_order_and_an_error_reaches_the_caller():
    worker, done = helper.Helper(), []

    def work():
        with worker.in_the_background():
            for number in range(50):
                worker.do(done.append, number)
            worker.do(int, "no number")
            worker.do(done.append, "after it")

    with pytest.raises(ValueError, match="no number"):
        work()
    assert done == list(range(50))


def test_a_request_to_stop_does_not_hide_a_failed_job():
    worker = helper.Helper()

    def work():
        with worker.in_the_background():
            worker.do(int, "no number")
            raise InterruptedError

    with pytest.raises(ValueError, match="no number"):
        work()
