import json
import os
import tracemalloc
from itertools import count

import numpy as np
import pytest

from qtool import InputError, RunError
from qtool.runs import formats
from qtool.runs.state_store import CHUNK_BYTES, StateStore


@pytest.fixture
def store(tmp_path):
    return StateStore(tmp_path / "state")


def noise(chunks, seed=0):
    return np.random.default_rng(seed).integers(256, size=chunks * CHUNK_BYTES, dtype=np.uint8)


def files(tmp_path):
    return {file.name: file.stat().st_ino for file in (tmp_path / "state").iterdir()}


def test_every_sort_of_value_comes_back(store):
    arrays = [
        np.array(3, np.int32),
        np.zeros((0, 4)),
        np.array([np.nan, -np.inf], np.float32),
        np.arange(300_000).reshape(3, -1).T,
        np.arange(70_000) % 3 == 0,
    ]
    plain = {"huge": 2**127 + 1, "third": 1 / 3, "none": None, "text": "é", "list": [[], {}]}
    store.save({"arrays": arrays, "scalar": np.float32(0.5), **plain})
    state = store.fill(store.outline(), {})
    for back, array in zip(state.pop("arrays"), arrays, strict=True):
        np.testing.assert_array_equal(back, array, strict=True)
    assert state == {"scalar": 0.5, **plain}


def test_a_save_writes_only_what_changed_and_leaves_nothing_stale(store, tmp_path):
    replay = noise(12)
    store.save({"replay": replay})
    before = files(tmp_path)
    replay[5 * CHUNK_BYTES + 7] += 1
    store.save({"replay": replay})
    after = files(tmp_path)
    assert len(after) == len(before) == 12 + 2
    assert len(after.items() - before.items()) == 1 + 2  # the chunk, the outline and the index


def test_neither_saving_nor_loading_makes_a_second_copy(store):
    replay, live = noise(24), np.zeros(24 * CHUNK_BYTES, np.uint8)
    tracemalloc.start()
    try:
        store.save({"ring": {"frames": replay}})
        live[...] = store.fill(store.outline(), {"ring": {"frames": live}})["ring"]["frames"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * CHUNK_BYTES
    assert (live == replay).all()


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(28, "No space left")])
def test_a_save_that_is_cut_off_anywhere_leaves_one_whole_state(store, monkeypatch, failure):
    states = [{"n": n, "replay": noise(2, n)} for n in range(2)]
    seen = []
    for cut_at in range(7):
        store.save(states[0])
        calls = count()

        def fsync(_, calls=calls, cut_at=cut_at):
            if next(calls) == cut_at:
                raise failure

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            try:
                store.save(states[1])
            except (KeyboardInterrupt, RunError):
                seen.append("cut")
        state = store.fill(store.outline(), {})
        assert (state["replay"] == states[state["n"]]["replay"]).all()
        seen.append(state["n"])
    assert set(seen) == {"cut", 0, 1}


def test_damage_to_any_file_is_found(store, tmp_path):
    store.save({"replay": noise(2)})
    for file in list((tmp_path / "state").iterdir()):
        whole = file.read_bytes()
        for broken in (whole[:-1], b"x" + whole[1:]):
            file.write_bytes(broken)
            with pytest.raises(InputError, match=f"{file.name} is missing or damaged"):
                store.fill(store.outline(), {})
        file.write_bytes(whole)


def test_a_newer_format_is_refused(store, tmp_path):
    store.save({})
    (tmp_path / "state/index.json").write_text(json.dumps({"format": formats.STATE + 1}))
    with pytest.raises(InputError, match="newer qtool"):
        store.outline()


@pytest.mark.parametrize("value", [{1, 2}, np.array([None]), object()])
def test_what_would_need_pickle_is_refused(store, value):
    with pytest.raises(RunError, match="cannot be saved"):
        store.save({"value": value})
