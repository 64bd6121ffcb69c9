"""The sentences of a report, by subject. Each is drawn from the records of the diagnosis."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sentence:
    text: str
    #: Only a sentence with a rank is in the headline. If that is too long, high ranks go first.
    rank: int | None = None
    #: The paragraph that it belongs to: a topic, and the name of a case if it is about one.
    topic: str = ""
    case: str | None = None
