import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl.envs.tasks.matrix_games import MatrixGameParams
from tests.probes import KEY


def play(env, *rounds):
    state, _ = env.reset(KEY, env.params)
    for row, column in rounds:
        state, outcome = env.step(state, {"row": row, "column": column}, KEY, env.params)
    return outcome


@pytest.mark.parametrize(
    ("env_id", "payoffs"),
    [
        ("PrisonersDilemma-v0", [(-1, -1), (-3, 0), (0, -3), (-2, -2)]),
        ("Coordination-v0", [(10, 10), (-10, -10), (-10, -10), (-10, -10)]),
        ("MatchingPennies-v0", [(1, -1), (-1, 1), (-1, 1), (1, -1)]),
        ("MatrixGame-v0", [(5, -5), (2, -2), (-1, 1), (6, -6)]),
    ],
)
def test_the_payoffs(env_id, payoffs):
    env = jaxrl.make_env(env_id)
    rewards = [play(env, moves).reward for moves in itertools.product((0, 1), repeat=2)]
    assert [(each["row"], each["column"]) for each in rewards] == payoffs


def test_players_see_the_last_rounds_of_a_game_that_need_not_be_square():
    env = jaxrl.make_env("MatrixGame-v0", payoffs="1,2,3;4,5,6", column_payoffs=np.eye(2, 3))
    first, third = play(env, (1, 2)), play(env, (1, 2), (0, 0), (1, 1))
    assert (first.reward, third.reward) == ({"row": 6, "column": 0}, {"row": 5, "column": 1})
    assert first.obs["row"]["opponent_moves"].tolist() == [[0, 0, 0], [0, 0, 1]]
    assert third.obs["column"]["opponent_moves"].tolist() == [[1, 0], [0, 1]]
    assert third.obs["column"]["own_moves"].tolist() == [[1, 0, 0], [0, 1, 0]]


@given(st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=3), min_size=1, max_size=3))
def test_a_matrix_reads_alike_however_it_is_typed(rows):
    expected = tuple(map(tuple, rows))
    with_semicolons = "".join(f"{', '.join(map(str, row))};" for row in rows)
    for text in (str(rows), str(rows).replace(" ", ""), str(expected), with_semicolons):
        assert MatrixGameParams(payoffs=text).payoffs == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"payoffs": [[1, 2], [3]]}, r"payoffs are ragged: .* \[2, 1\]"),
        ({"column_payoffs": "[[1],[2,3]]"}, "column_payoffs are ragged"),
        ({"column_payoffs": [[1, 2, 3]] * 2}, r"shape \(2, 2\), but column_payoffs \(2, 3\)"),
        ({"payoffs": []}, "payoffs need two rows"),
        ({"payoffs": "[1,2]"}, "payoffs need two rows"),
        ({"payoffs": "[[(3,3),(0,5)],[(5,0),(1,1)]]"}, "rows of single numbers"),
        ({"payoffs": [[1, np.nan]]}, "payoffs must be a finite number"),
    ],
)
def test_bad_payoffs_are_refused(settings, message):
    with pytest.raises(jaxrl.InputError, match=message):
        jaxrl.make_env("MatrixGame-v0", **settings)
