"""Narrowing a sweep to the places where a head could matter.

Gradients would be cheaper, but they vanish where attention is sharp, and so miss a head that
mends the whole failure. These patches are exact, and use every twin.
"""

from dataclasses import replace

import numpy as np

from sudoku_interp.engine.sites import Site, make_sites
from sudoku_interp.methods.activation_patching import twin_effects, twin_pairs
from sudoku_interp.model.hooked import HookedSudokuTransformer
from sudoku_interp.tasks.twins import Twins

#: A place is one kind of site, in one layer and at one role.
PLACES = 24
NOTE = (
    f"Single heads were patched only at the {PLACES} places where patching all of a layer's heads "
    "at once changed most. With thorough=True, they are patched everywhere."
)


def every_site(model: HookedSudokuTransformer, donor: Twins, recipient: Twins) -> list[Site]:
    return make_sites(model, twin_pairs(donor, recipient).shared_roles)


def shortlist(model: HookedSudokuTransformer, donor: Twins, recipient: Twins) -> list[Site]:
    """Return every stream and MLP, and each head at the places where all together change most."""
    sites = every_site(model, donor, recipient)
    places = [replace(site, head=None) for site in sites if site.head == 0]
    changes = np.abs(twin_effects(model, donor, recipient, places)).mean(axis=1)
    best = {places[index] for index in np.argsort(-changes, kind="stable")[:PLACES]}
    return [site for site in sites if site.head is None or replace(site, head=None) in best]
