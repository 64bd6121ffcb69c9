"""How far Hidden Singles can be answered without doing the task."""

import numpy as np
from jaxtyping import Float
from scipy.optimize import minimize
from scipy.special import expit

from sudoku_interp.errors import InputError
from sudoku_interp.sudoku import rules
from sudoku_interp.sudoku.geometry import HOUSES
from sudoku_interp.tasks.batch import Problems
from sudoku_interp.tasks.formats import DIRECT_HIDDEN_SINGLE, HIDDEN_SINGLE


def audit_shortcuts(problems: Problems) -> dict[str, float]:
    """Return the final-answer accuracy of four shortcuts. Chance is 0.5 on a balanced set.

    `majority` always gives the commoner answer. `digit_blind` never reads the prompt's digit: it
    says yes if some digit has the goal as its only place. `counts` is a logistic regression on the
    number of clues, of copies of the digit and of empty cells in the house, fitted on the first
    half of the problems and scored on the second. `other_house` answers correctly, but for another
    house of the goal cell: for each kind of asked house, whichever other kind scores better.
    """
    problems = Problems.of(problems)
    if problems.format not in (HIDDEN_SINGLE, DIRECT_HIDDEN_SINGLE) or len(problems) < 4:
        raise InputError("the audit needs at least four Hidden Singles.")
    answers, each = problems.answers, np.arange(len(problems))
    can = rules.candidates(problems.grids)
    some_digit = (can[each, problems.goals] & ~can[each[:, None], problems.cells].any(1)).any(1)

    counts = [
        (problems.grids > 0).sum(axis=1),
        (problems.grids == problems.digits[:, None]).sum(axis=1),
        problems.empty.sum(axis=1),
    ]
    features = np.column_stack([count[:, None] == np.unique(count) for count in counts]).astype(
        float
    )
    half = len(problems) // 2
    guesses = features[half:] @ _fit_logistic(features[:half], answers[:half].astype(float)) > 0
    return {
        "majority": float(max(answers.mean(), 1 - answers.mean())),
        "digit_blind": float((some_digit == answers).mean()),
        "counts": float((guesses == answers[half:]).mean()),
        "other_house": _other_house_accuracy(problems),
    }


def _other_house_accuracy(problems: Problems) -> float:
    right = 0
    for asked in range(len(HOUSES)):
        some = problems[problems.houses == asked]
        parts = some.format, some.grids, some.digits, some.goals
        others = (np.full(len(some), house) for house in range(len(HOUSES)) if house != asked)
        right += max(
            (Problems.about_goals(*parts, h).answers == some.answers).sum() for h in others
        )
    return float(right / len(problems))


def _fit_logistic(
    features: Float[np.ndarray, "n feature"], labels: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "feature"]:
    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = features @ weights
        loss = (np.logaddexp(0, scores) - labels * scores).sum() + weights @ weights / 2
        return float(loss), features.T @ (expit(scores) - labels) + weights

    return minimize(loss_and_gradient, np.zeros(features.shape[1]), jac=True, method="L-BFGS-B").x
