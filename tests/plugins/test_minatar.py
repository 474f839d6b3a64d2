import pytest
from PIL import Image

import qtool
from tests.helpers import QUICK, outcome


@pytest.mark.filterwarnings("error::qtool.QtoolWarning")
def test_it_resumes_exactly_and_is_filmed(cli):
    game = {"env.id": "MinAtar/Breakout-v1", "env.kwargs": {"sticky_action_prob": 0.5}}
    game |= {"network.kind": "linear", "eval.every_steps": 200, "train.report_every_steps": 100}
    game |= {"exploration.kind": "constant"}
    qtool.train(QUICK, out="whole", overrides=game, quiet=True)
    qtool.train(QUICK, out="run", overrides=game | {"train.steps": 200}, quiet=True)
    qtool.resume("run", overrides={"train.steps": 400}, quiet=True)
    assert outcome("run") == outcome("whole")
    assert cli("eval", "run", "--video", "game.gif").exit_code == 0
    with Image.open("game.gif") as video:
        assert video.size == (320, 320)
        assert len(video.convert("RGB").getcolors()) > 2


def test_a_misspelt_game_gets_the_nearest(cli):
    result = cli("check", QUICK, "--set", "env.id=MinAtar/Breakout")
    assert "Did you mean `MinAtar/Breakout-v1`?" in result.stderr
