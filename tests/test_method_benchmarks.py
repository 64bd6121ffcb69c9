"""The table of methods is whole, and its count of matrix work is right."""

import inspect

import torch
from matrix_work import Products
from method_cases import CASES

import sudoku_interp as si
from sudoku_interp.model.affine import affine

#: These do no work that grows with a size.
INSTANT = {
    *("allow_unseen_formats", "draw_board", "make_sites", "memory_budget", "register"),
    *("shipped_models", "shipped_snapshots", "token_difference"),
}


def test_every_public_function_is_timed():
    functions = {name for name in si.__all__ if inspect.isfunction(getattr(si, name))}
    assert functions - INSTANT - set(CASES) == {"localise", "sweep"}, "doors.py has these two"


def test_products_are_counted_forward_and_backward_and_only_while_asked():
    x, W = (torch.ones(shape, requires_grad=True) for shape in ((1024, 8), (8, 6)))
    with Products() as products:
        for is_by_onednn in (False, True):
            affine(x, W, torch.zeros(6), training=is_by_onednn).sum().backward()
        with torch.inference_mode():
            halves = torch.ones(5, 4, 3, dtype=torch.bfloat16)
            assert (torch.einsum("bij,bkj->bik", halves, halves) == 3).all()
    x @ W
    assert products.flops == {"float32": 2 * 3 * (2 * 1024 * 8 * 6), "bfloat16": 2 * 5 * 4 * 3 * 4}
