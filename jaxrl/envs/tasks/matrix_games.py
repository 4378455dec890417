"""Repeated games of two players, whose payoffs are matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.errors import InputError
from jaxrl.core.multi_agent import OPPONENT_MOVES, OWN_MOVES, MultiAgentSpec
from jaxrl.core.settings import Settings, static
from jaxrl.core.spaces import Box, Discrete
from jaxrl.core.types import Key, PyTree, TimeStep
from jaxrl.core.values import SIZE
from jaxrl.envs.tasks.base import BuiltIn
from jaxrl.envs.tasks.canvas import BODY, INK, Canvas

Matrix = tuple[tuple[float, ...], ...]
_ROUNDS = 1000


class GameParams(Settings):
    """The length of the observed history."""

    history: int = static(2, "Number of past rounds in an observation.", SIZE)


class MatrixGameParams(GameParams):
    """The history length, and the payoffs of a custom game."""

    payoffs: Matrix = static(
        ((5, 2), (-1, 6)), "Payoff matrix of the row player, as in `[[5,2],[-1,6]]`."
    )
    column_payoffs: Matrix | None = static(
        None, "Payoff matrix of the column player, indexed like `payoffs`. Default: zero-sum."
    )


class _Game(BuiltIn):
    """A repeated game. The state is both players' one-hot moves, oldest first, initially zeros."""

    dt = 0.1
    params: Any = GameParams()
    payoffs: Matrix
    column_payoffs: Matrix | None = None

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        source = self.params if isinstance(self.params, MatrixGameParams) else self
        row = _as_matrix("payoffs", source.payoffs)
        given = source.column_payoffs
        column = -row if given is None else _as_matrix("column_payoffs", given)
        if row.shape != column.shape:
            raise InputError(
                f"payoffs have the shape {row.shape}, but column_payoffs {column.shape}; both "
                "need a row for each move of the row player"
            )
        self._tables = {"row": row, "column": column}
        moves = (Box(0, 1, (self.params.history, count)) for count in row.shape)
        actions = dict(zip(self._tables, map(Discrete, row.shape), strict=True))
        self.spec = MultiAgentSpec(_views(*moves), actions, _ROUNDS)

    def reset(self, key: Key, params: GameParams) -> tuple[PyTree, PyTree]:
        counts = self._tables["row"].shape
        state = tuple(jnp.zeros((params.history, count), jnp.float32) for count in counts)
        return state, _views(*state)

    def step(
        self, state: PyTree, action: PyTree, key: Key, params: GameParams
    ) -> tuple[PyTree, TimeStep]:
        moves = action["row"], action["column"]
        state = tuple(
            jnp.vstack([past[1:], jax.nn.one_hot(move, past.shape[1], dtype=past.dtype)])
            for past, move in zip(state, moves, strict=True)
        )
        reward = {player: jnp.asarray(table)[moves] for player, table in self._tables.items()}
        return state, TimeStep(_views(*state), reward)

    def render(self, state: PyTree, params: GameParams) -> np.ndarray:
        """Draws the matrix's cells, with the last round's cell marked."""
        played = np.outer(state[0][-1], state[1][-1])
        side = max(played.shape)
        canvas = Canvas(left=-1, right=side, bottom=-side, top=1, width=240)
        for (row, column), is_played in np.ndenumerate(played):
            canvas.disc((column, -row), *((0.4, BODY) if is_played else (0.1, INK)))
        return canvas.pixels()


def _views(of_row: Any, of_column: Any) -> dict[str, Any]:
    return {
        "row": {OWN_MOVES: of_row, OPPONENT_MOVES: of_column},
        "column": {OWN_MOVES: of_column, OPPONENT_MOVES: of_row},
    }


def _as_matrix(name: str, rows: Matrix) -> np.ndarray:
    lengths = [len(row) for row in rows]
    if len(set(lengths)) > 1:
        raise InputError(f"{name} are ragged: the rows have the lengths {lengths}; make them equal")
    # A flat list reads as one column.
    if min(len(rows), *lengths, 2) < 2:
        raise InputError(f"{name} need two rows and two columns or more, as in [[1,-1],[-1,1]]")
    return np.array(rows, np.float32)


class MatrixGame(_Game):
    """A game with custom payoffs. The default is zero-sum, with the value 3.2."""

    params = MatrixGameParams()


class PrisonersDilemma(_Game):
    """The iterated prisoner's dilemma: action 0 cooperates, and 1 defects."""

    payoffs = ((-1, -3), (0, -2))
    column_payoffs = ((-1, 0), (-3, -2))


class Coordination(_Game):
    """A coordination game: both players gain only if both play action 0."""

    payoffs = column_payoffs = ((10, -10), (-10, -10))


class MatchingPennies(_Game):
    """The row player wins if the moves are equal, and otherwise the column player."""

    payoffs = ((1, -1), (-1, 1))
