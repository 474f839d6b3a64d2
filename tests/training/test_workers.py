import os
import signal

import psutil
import pytest

import qtool
from qtool.training.assembly import make_environment
from tests.helpers import ENVS, QUICK, env, outcome, quick_recipe


def train(out, overrides):
    return qtool.train(QUICK, out=out, overrides={"env.count": 3, **overrides}, quiet=True)


@pytest.mark.parametrize(
    "env_id", ["Taxi-v4", pytest.param(env("Composed"), marks=pytest.mark.slow)], ids=["a", "b"]
)
def test_workers_give_the_same_run_and_resume_it_and_end(env_id):
    same = {"env.id": env_id, "env.max_episode_steps": 15, "eval.every_steps": 0}
    train("one", same)
    qtool.resume("one", overrides={"train.steps": 500}, quiet=True)
    train("two", same | {"env.workers": 2})
    qtool.resume("two", overrides={"train.steps": 500}, quiet=True)
    assert outcome("one") == outcome("two")
    assert not psutil.Process().children()


def test_an_exception_in_a_worker_names_the_users_line():
    faulty = {"env.id": env("Faulty"), "env.kwargs.fault": "raises", "train.steps": 900}
    with pytest.raises(qtool.RunError, match="ZeroDivisionError") as failure:
        train("run", faulty | {"env.workers": 1, "eval.every_steps": 0})
    assert f"{ENVS}, line" in str(failure.value)
    assert not psutil.Process().children()


@pytest.mark.skipif(os.name == "nt", reason="it needs SIGKILL")
def test_a_worker_that_dies_is_reported():
    pool = make_environment(quick_recipe({"env.workers": 1}).env)
    try:
        (worker,) = psutil.Process().children()
        worker.send_signal(signal.SIGKILL)
        with pytest.raises(qtool.RunError, match="ended with status -9"):
            pool.reset([0])
    finally:
        pool.close()
