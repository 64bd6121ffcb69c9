"""Keep tests quick where the code under test gives a shipped name without a recipe."""

import sudoku_interp as si


def use_fast_2(monkeypatch):
    """Let each shipped name, and the list of snapshots, stand for the small `fast-2` models."""
    load = si.HookedSudokuTransformer.from_pretrained
    snapshots = si.shipped_snapshots().query("recipe == 'fast-2'")

    def load_small(name, seed=None, *, recipe=None, **options):
        if name in si.CONDITIONS:
            recipe = recipe or "fast-2"
        return load(name, seed, recipe=recipe, **options)

    monkeypatch.setattr(si.HookedSudokuTransformer, "from_pretrained", staticmethod(load_small))
    monkeypatch.setattr(si, "shipped_snapshots", lambda: snapshots)
