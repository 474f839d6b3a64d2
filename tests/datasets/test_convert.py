"""Tables as people save them. Most hold two episodes: one terminates, and one is cut off."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest

from tests.datasets.kit import message, read
from tests.helpers import QUICK, sets

PLAIN = """\
episode,step,obs_0,obs_1,action,reward,next_obs_0,next_obs_1,terminated,truncated
0,0,0.5,1,0,1.5,1.5,2,False,False
0,1,1.5,2,1,-2,2.5,3,True,False
1,0,7,8,2,0,9,10,False,True
"""
EXPECTED = [
    ([[0.5, 1], [1.5, 2], [2.5, 3]], [0, 1], [1.5, -2], True),
    ([[7, 8], [9, 10]], [2], [0], False),
]
HEADER, *ROWS = PLAIN.splitlines(keepends=True)
FORMS = {
    "plain": PLAIN,
    "excel": "\ufeff" + PLAIN.replace("\n", "\r\n").replace("False", "FALSE") + ",,,,,,,,,\r\n",
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";").replace(".", ","),
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": PLAIN.replace(",", " , "),
    "title": "My log, of May\n\n" + PLAIN,
    "shuffled": HEADER + ROWS[1] + ROWS[2] + "\n" + ROWS[0],
    "appended": HEADER + ROWS[0] + ROWS[1] + HEADER + ROWS[2],
    "lists": """\
,State,Action,Reward,Next State,Done,TimeOut
0,"[0.5, 1]",0,1.5,[1.5 2. ],0,0
1,"array([1.5, 2.], dtype=float32)",1.0,-2,"(np.float64(2.5), np.int64(3))",1,0
2,[7 8],[2],0,"[9, 10]",1,1
""",
    "named": """\
date,stock,price,action,reward,stock_next,price_next,terminal,truncated,note
May 1,0.5,1,0,1.5,1.5,2,no,no,fine
May 2,1.5,2,1,-2,2.5,3,yes,no,
May 3,7,8,2,0,9,10,no,yes,odd
""",
    "dicts": """\
obs,action,reward,next_obs,terminated,truncated
"{'x': 0.5, 'y': array([1])}",0,1.5,"{'x': 1.5, 'y': array([2])}",0,0
"{'y': 2, 'x': np.float32(1.5)}",1,-2,"{""x"": 2.5, ""y"": 3}",1,0
"{'x': 7, 'y': 8}",2,0,"{'x': 9, 'y': 10}",0,1
""",
    "interleaved": """\
env_id,episode,step,x,T,action,reward,terminated
0,0,0,0.5,1,0,1.5,0
1,0,0,7,8,2,0,0
0,0,1,1.5,2,1,-2,1
1,0,1,9,10,,,
0,0,2,2.5,3,,,
""",
    "final rows": """\
ep,x,y,a,r,terminated
first,0.5,1,0,1.5,
,1.5,2,1,-2,1
,2.5,3,,,
second,7,8,2,0,
,9,10,,,
""",
}


def convert(cli, text, *flags):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return cli("convert", "log.csv", "-o", "data", "--json", *flags)


def stored():
    for own in read():
        assert (own.terminations ^ own.truncations).tolist() == [False] * (len(own) - 1) + [True]
    parts = ((e.observations, e.actions, e.rewards, e.terminations[-1]) for e in read())
    return [tuple(part.tolist() for part in own) for own in parts]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_episodes(cli, form):
    result = convert(cli, FORMS[form])
    assert (result.exit_code, "warning" in result.stderr) == (0, False), result.output
    assert stored() == EXPECTED


@pytest.mark.parametrize("flags", [[], ["--column", "step="]])
def test_a_log_of_each_reset_and_step_has_its_actions_a_row_later(cli, flags):
    text = "step,x,y,action,reward,terminated,truncated\n0,0.5,1,,,,\n1,1.5,2,0,1.5,0,0\n"
    text += "2,2.5,3,1,-2,1,0\n0,7,8,,,,\n1,9,10,2,0,0,1\n"
    assert "the one that led to the observation" in message(convert(cli, text, *flags))
    assert stored() == EXPECTED


def test_dates_order_the_rows_and_may_skip_a_weekend(cli):
    text = "date,x,action,reward,terminated\n2026-03-09,3,0,0,0\n"
    text += "2026-03-06,2,1,0,0\n2026-03-05,1,0,0,0\n2026-03-04,0,0,0,0\n"
    assert "--column step=date" in message(convert(cli, text))
    assert convert(cli, text, "--column", "step=date").exit_code == 0
    assert stored()[1][:2] == ([[0], [1], [2], [3]], [0, 0, 1])


def test_a_later_part_is_read_as_the_first_was(cli):
    convert(cli, "x,y,action,reward,terminated\n1,2,N,0,1\n3,4,S,0,1\n5,6,E,0,1\n")
    assert convert(cli, "y,x,action,reward,terminated\n8,7,S,0,1\n").exit_code == 0
    assert [(seen[0], action) for seen, (action,), *_ in stored()][1:] == [
        ([3, 4], 2),
        ([5, 6], 0),
        ([7, 8], 2),
    ]
    assert "`W`, which" in message(convert(cli, "x,y,action,reward,terminated\n8,7,W,0,1\n"))
    assert "is x, y, and" in message(convert(cli, "x,z,action,reward,terminated\n8,7,S,0,1\n"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("stock,O2,action,reward,terminated\n1,2,0,0,1\n1,2,1,0,1\n", "is O2, without stock"),
        ("x,action,reward,terminated\n1,0,0,1\n1,50,0,1\n", "0 to 50, of which only 2 occur"),
        ("x,action,reward,terminated\n1,0,0,0\n2,,0,0\n3,1,0,1\n", "line 4 does not follow"),
    ],
    ids=["left out", "few actions", "no action"],
)
def test_a_doubtful_reading_gives_a_warning(cli, text, said):
    assert said in message(convert(cli, text))


def test_parquet_with_arrays_in_its_cells(cli):
    columns = {
        "observation": [[0.5, 1], [1.5, 2], [7, 8]],
        "next_observation": [[1.5, 2], [2.5, 3], [9, 10]],
    }
    columns |= {"episode": [0, 0, 1], "action": [0, 1, 2], "reward": [1.5, -2, 0]}
    frame = pandas.DataFrame(columns | {"terminated": [False, True, False]})
    frame.set_index("episode").to_parquet("log.parquet")
    assert cli("convert", "log.parquet", "-o", "data").exit_code == 0
    assert stored() == EXPECTED


def test_without_next_observations_a_cut_off_episode_ends_a_step_sooner(cli):
    text = "t,level,order,profit,end\n0,1,0,5,0\n1,2,1,6,1\n0,3,1,7,0\n1,4,0,8,0\n2,5,0,9,0\n"
    roles = "action=order", "reward=profit", "terminated=end"
    result = convert(cli, text, *(word for role in roles for word in ("--column", role)))
    assert json.loads(result.stdout)["columns"]["observation"] == ["level"]
    assert stored() == [
        ([[1], [2], [2]], [0, 1], [5, 6], True),
        ([[3], [4], [5]], [1, 0], [7, 8], False),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "s,a,r,s',terminated\n0,0,1,1,0\n1,1,1,2,0\n5,0,1,6,0\n6,1,1,7,1\n",
        "step,s,a,r,terminated\n0,0,0,1,0\n1,1,1,1,0\n2,2,1,1,0\n5,5,0,1,0\n6,6,1,1,1\n",
    ],
)
def test_no_transition_is_made_up_across_missing_rows(cli, text):
    assert "does not follow from the step before it" in message(convert(cli, text))
    assert [(seen[:2], is_end) for seen, *_, is_end in stored()] == [
        ([[0], [1]], False),
        ([[5], [6]], True),
    ]
    assert stored()[0][0][2:] == [[2]]


def test_columns_are_in_the_order_of_their_numbers_and_text_becomes_categories(cli):
    names = sorted(f"obs{index}" for index in range(12))
    rows = [",".join([*(name[3:] for name in names), action, "0,1"]) for action in ("sell", "buy")]
    result = convert(cli, "\n".join([",".join([*names, "action,reward,terminated"]), *rows]))
    assert json.loads(result.stdout)["labels"] == {"action": ["buy", "sell"]}
    assert [(seen[0], actions) for seen, actions, *_ in stored()] == [
        ([*range(12)], [1]),
        ([*range(12)], [0]),
    ]


def test_categories_that_differ_only_in_spelling_give_a_warning(cli):
    result = convert(cli, "state,action,reward,terminated\nsun,0,1,1\nSun.,1,1,1\n")
    assert "has both `Sun.` and `sun`" in message(result)


def test_with_an_environment_done_at_its_time_limit_is_a_truncation(cli):
    text = "state,action,reward,next_state,done\n0,1,0,4,0\n4,2,0,5,1\n"
    text += "0,0,0,0,0\n0,0,0,0,0\n0,2,0,1,1\n"
    flags = "--env", QUICK, *sets("env.id=FrozenLake-v1", "env.max_episode_steps=3")
    assert convert(cli, text, *flags).exit_code == 0
    assert stored() == [
        ([0, 4, 5], [1, 2], [0, 0], True),
        ([0, 0, 0, 1], [0, 0, 2], [0, 0, 0], False),
    ]
    assert read()[0].observations.dtype == np.int64


@pytest.mark.parametrize(
    ("text", "flags", "said"),
    [
        (PLAIN.replace("7,8", "NaN,8"), [], "line 4 (episode 1, step 0): the observation has nan"),
        (PLAIN.replace("1,-2", "1,"), [], "line 3 (episode 0, step 1): the reward has nan"),
        (PLAIN.replace("1,-2", ",-2"), [], "line 3 (episode 0, step 1): the action has nan"),
        (PLAIN.replace("-2", '"1,234"'), [], "line 3: `reward` is `1,234`"),
        (PLAIN.replace("-2", "(2)"), [], "line 3: `reward` is `(2)`"),
        ("step,x,action\n0,1,0\n0,7,0\n1,2,1\n1,8,1\n", [], "line 3: `step` does not rise"),
        ("ep,x,action,reward\n0,1,0,0\n0,2,,0\n0,3,1,1\n", [], "step 1): the action has nan"),
        ("obs,action\n" + "".join(f"<{n}>,{n % 2}\n" for n in range(60)), [], "cannot be a categ"),
        ("price,action\n2.5 kg,0\n3 kg,1\n", [], "line 2: `price` is `2.5 kg`"),
        ("note,t,x,action\n,0,1,0\n,1,2,1\nEnd,,,\n", ["--column", "observation=x"], "line 4"),
        (PLAIN.replace("True,False", "2,False"), [], "line 3: `terminated` is 2"),
        (PLAIN + "1,1,9,1", [], "line 5 is cut short"),
        (PLAIN + "1,1,9,1,1,1,1,1,0,0,5,5\n", [], "line 5"),
        (FORMS["lists"].replace("[7 8]", "[7 ... 8]"), [], "Print all of an array's numbers"),
        (FORMS["lists"].replace("[7 8]", "[7]"), [], "line 4: `State` has 1 numbers, and 2"),
        (PLAIN.replace("action", "move"), [], "--column action=NAME"),
        (PLAIN.replace("obs_1,action", "obs_0,action"), [], "two columns called `obs_0`"),
        (PLAIN, ["--column", "reward=rewad"], "Did you mean `reward`?"),
        (PLAIN, ["--column", "rewrd=reward"], "there is no role"),
        (PLAIN, ["--env", QUICK], "has 2 numbers (obs_0, obs_1), and the environment's has 4"),
        (PLAIN.encode("utf-16"), [], "Save it as CSV in UTF-8"),
        (HEADER, [], "has no rows"),
        ("", [], "is no table"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_is_named_and_nothing_is_written(cli, text, flags, said):
    result = convert(cli, text, *flags)
    assert said in message(result)
    assert (result.exit_code, Path("data").exists()) == (2, False)
