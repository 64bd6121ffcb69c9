"""The terms of a report. A page defines those that it uses, in the section that first does."""

import re
from typing import NamedTuple

from markupsafe import Markup

from sudoku_interp.diagnosis.components import BEATS_RANDOM, LOCALISED, MOST_COMPONENTS


class Term(NamedTuple):
    #: A regular expression for the words that need the definition.
    use: str
    #: Whole sentences, with the term between asterisks.
    definition: str


#: In the order in which they are defined. A definition leans only on those above it.
TERMS = (
    Term("houses?", "A cell's *houses* are its row, its column and its box."),
    Term(
        "hidden singles?|goal cell",
        "A *Hidden Single* asks whether the *goal cell* is the only place for a digit in one of "
        "its houses.",
    ),
    Term(
        "lines?|queried cell",
        "A reply with steps lists the house's five other cells, one *line* each, and says whether "
        "that *queried cell* can contain the digit.",
    ),
    Term("the candidate", "The *candidate* is the digit that the prompt asks about."),
    Term("blockers?", "A *blocker* is a copy of the digit in one of the queried cell's houses."),
    Term("peers", "A cell's *peers* are the cells that share a house with it."),
    Term(
        "naked singles?",
        "A *Naked Single* is the subtask that asks only for lines, after a shorter prompt.",
    ),
    Term("full houses?", "A *Full House* is the subtask that asks if each other cell is filled."),
    Term("question word", "The *question word*, such as can_contain, comes just after the prompt."),
    Term("read-outs?", "The *read-out* is a line's column number, which its yes or no follows."),
    Term("held[- ]out", "A *held-out* Hidden Single is of a kind that training never showed."),
    Term("within distribution", "Problems like those in training are *within distribution*."),
    Term(
        "strict|usual",
        "A shortcut, such as checking another house, answers most *usual* Hidden Singles. On "
        "*strict* ones, every known shortcut scores 50%.",
    ),
    Term(r"heads?|L\d+H\d+", "L0H1 is *head* 1 of layer 0. Layers and heads count from 0."),
    Term("components?", "A *component* is one head or one layer's MLP, at one token."),
    Term(
        "patch(?:ed|es|ing)?",
        "To *patch* a component is to give it the activation that it has in another problem.",
    ),
    Term("logits?", "A *logit* is the model's score for a next word, before the softmax."),
    Term(
        "twins?",
        "*Twins* are two problems that differ in one cell, which is a blocker in only one of them.",
    ),
    Term(
        "twin difference",
        "The *twin difference* is how much that blocker raises the logit of no over that of yes, "
        "at the read-out.",
    ),
    Term(
        "gap",
        "The *gap* is the twin difference within distribution minus that of held-out problems. It "
        "is in logits, and is not an accuracy.",
    ),
    Term(
        "routes?",
        "A *route* is a way for the prompt's digit to reach the read-out. Later layers can read "
        "its own token, or a copy that earlier layers have written at a later word.",
    ),
    Term("leakage", "*Leakage* is the part of a patch's effect that only copies an answer over."),
    Term(
        "the error",
        "Each held-out problem that gets a wrong token is paired with the nearest problem within "
        "distribution. The *error* is how many more logits that token leads by in the first.",
    ),
    Term("fresh", "*Fresh* puzzles played no part in choosing what is measured on them."),
    Term(
        "localised|distributed",
        f"A failure is *localised* if at most {MOST_COMPONENTS} components account for "
        f"{LOCALISED:.0%} of it and beat {BEATS_RANDOM:.0%} of random sets. If the search finds no "
        "such set, it is *distributed*.",
    ),
    Term("mixed", "The verdict is *mixed* if the held-out digits get different verdicts."),
    Term(
        "circuit",
        "The *circuit* is a small set of components that answers a line within distribution, "
        "while every other component is patched from an unrelated problem.",
    ),
)


def _uses(text: str, term: Term) -> bool:
    return bool(re.search(rf"\b(?:{term.use})\b", text, re.IGNORECASE))


class Glossary:
    """Remembers which terms a page has defined so far."""

    def __init__(self) -> None:
        self._defined: set[Term] = set()

    def introduce(self, html: str) -> list[Markup]:
        """Return the definitions that this part of the page needs, and that it still lacks."""
        text = Markup(re.sub(r"(?s)<(script|style)>.*?</\1>|<[^>]*>", " ", html)).striptags()
        needed = []
        for term in reversed(TERMS):
            if term not in self._defined and _uses(text, term):
                needed.append(term)
                text += f" {term.definition}"
        self._defined.update(needed)
        definitions = (term.definition for term in reversed(needed))
        return [Markup(re.sub(r"\*(.+?)\*", r"<dfn>\1</dfn>", each)) for each in definitions]
