import numpy as np

from ts_ppl.regressors.base import Guess
from ts_ppl.regressors.links import Link


def test_a_step_moves_freely_but_not_onto_a_bound():
    link = Link(np.array([0, 0, 0, 0, -np.inf]), np.array([np.inf, np.inf, np.inf, 1, np.inf]))
    centre, scale = np.array([[2.0, 2.0, 2.0, 0.8, 2.0]]), np.array([[20.0, 4.0, 1.0, 0.2, 20.0]])
    guess = Guess(centre, scale, centre, centre[:, :0])
    moved = guess.moved(np.array([-1.0, -1.0, -1.0, 2.0, -1.0]), np.ones(5), link)
    np.testing.assert_allclose(moved.point, [[2.0, 1.0, 1.0, 0.95, -18.0]])
