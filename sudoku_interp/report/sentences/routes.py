"""Why a held-out digit fails where trained ones do not: the route by which each one travels."""

from collections.abc import Iterator

from sudoku_interp.diagnosis.records import Carried, CaseRecord, DigitRoutes, Report
from sudoku_interp.engine.statistics import MIN_GAP
from sudoku_interp.report.sentences import Sentence
from sudoku_interp.report.wording import ROUTES, logits, tenths


def _strongest(carried: Carried) -> str:
    return max(carried["routes"], key=lambda route: carried["routes"][route]["value"])


def _carries_half(carried: Carried, route: str) -> bool:
    return carried["routes"][route]["value"] >= max(MIN_GAP, carried["whole"]["value"] / 2)


def _part(carried: Carried, route: str) -> str:
    """Return words such as "17.0 logits (19.2 by all routes)"."""
    own, whole = carried["routes"][route]["value"], carried["whole"]["value"]
    return f"{tenths(own)} logits ({tenths(whole)} by all routes)"


def digit_routes(report: Report, case: CaseRecord) -> Iterator[Sentence]:
    """Say which route trained digits take, and what it carries of the held-out one in each task."""
    found = case.get("routes")
    if not found:
        return
    route, name = _strongest(found["trained"]), case["name"]
    trained, held_out = (side["routes"][route] for side in (found["trained"], found["held_out"]))
    is_main = _carries_half(found["trained"], route)
    is_lost = held_out["high"] < trained["low"]
    if is_main and is_lost:
        less = "hardly" if 4 * held_out["value"] < trained["value"] else "less of"
        yield Sentence(
            f"{ROUTES[route].capitalize()} carries trained digits ({tenths(trained['value'])} "
            f"logits), but {less} {name} ({tenths(held_out['value'])}).",
            2 if case is report["cases"][0] else None,
        )
        wholes = (tenths(side["whole"]["value"]) for side in (found["trained"], found["held_out"]))
        yield Sentence("By all routes, their twin differences are {} and {}.".format(*wholes))
    else:
        part = _part(found["trained"], route)
        if not is_main:
            yield Sentence("No one route carries half of a trained digit's twin difference.")
        yield Sentence(f"Trained digits arrive most through {ROUTES[route]}, giving {part}.")
        less = "less" if is_lost else "not clearly less"
        yield Sentence(f"For {name} that route gives {tenths(held_out['value'])}, which is {less}.")
    if found["naked"]:
        yield from _in_a_naked_single(found, found["naked"], route, is_lost)


def _in_a_naked_single(
    found: DigitRoutes, naked: Carried, route: str, is_lost: bool
) -> Iterator[Sentence]:
    name, own = f"digit {found['digit']}", _strongest(naked)
    serves, part = _carries_half(naked, route), _part(naked, route)
    if is_lost and not serves:
        yield Sentence(f"In a Naked Single too, {name} gets only {part} from that route.")
    else:
        yield Sentence(f"In a Naked Single, {name} gets {part} from that route.")
    if serves:
        if is_lost and found["held_out"]["routes"][route]["high"] < naked["routes"][route]["low"]:
            yield Sentence("So it can serve that digit, and does so less in a Hidden Single.")
    elif naked["routes"][own]["low"] > max(MIN_GAP, naked["routes"][route]["high"]):
        there, here = (tenths(s["routes"][own]["value"]) for s in (naked, found["held_out"]))
        yield Sentence(
            f"There it arrives most through {ROUTES[own]}, giving {there} logits. In a Hidden "
            f"Single that other route gives {here}."
        )
    if hidden := found["without_extra_words"]:
        yield Sentence(
            "If the first layer cannot see the words of the prompt that a Naked Single lacks, "
            f"{name}'s twin difference goes from {tenths(found['held_out']['whole']['value'])} "
            f"to {logits(hidden)}."
        )
