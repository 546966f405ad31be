"""A synthetic sample of film reviews."""

import random
from collections.abc import Sequence
from typing import Literal

from fnets._examples import Dataset
from fnets.data._reading import read
from fnets.runtime import show

_SIZES = {"train": 2000, "test": 400}

# Words and phrases of blame, then of praise.
_ADJECTIVES = (
    ["bad", "dull", "awful", "boring", "terrible", "weak", "clumsy", "tedious", "flat", "lifeless", "silly", "bland"],
    [
        "good",
        "fine",
        "great",
        "wonderful",
        "superb",
        "moving",
        "clever",
        "charming",
        "funny",
        "gripping",
        "fresh",
        "warm",
    ],
)
_VERBS = (["hated", "disliked", "regretted", "resented"], ["loved", "enjoyed", "liked", "admired"])
_VERDICTS = (
    ["A waste of time.", "Avoid it.", "I nearly fell asleep.", "What a mess!", "Save your money.", "I left early."],
    ["Highly recommended.", "Go and see it.", "I would watch it again.", "What a delight!", "A real gem.", "Bravo!"],
)
_WHOLE = ["film", "movie", "story", "comedy", "drama", "thriller"]
_PARTS = ["acting", "plot", "script", "ending", "music", "cast", "dialogue", "direction", "photography", "pace"]
_DEGREES = ["", "", "really ", "very ", "quite ", "rather ", "truly "]
_COMPANY = ["my sister", "a friend", "my parents", "the children", "two colleagues", "my neighbour"]
_TIMES = ["last night", "on Sunday", "at a festival", "on a plane", "years ago", "during the holidays"]
_PEOPLE = ["a teacher", "two brothers", "a retired spy", "a young pianist", "a farmer", "an old detective"]
_PLACES = ["Lisbon", "a small town", "the far north", "Tokyo", "a fishing village", "the desert"]


def sample(split: Literal["train", "test"] = "train") -> Dataset:
    """A synthetic sample of film reviews labelled "neg" or "pos": 2,000 to train on, or 400 others to test on.

    >>> sample("test")
    Dataset(400 examples, 2 labels, task='classify')

    A seeded grammar writes them, with negation, mixed opinions and a few wrong labels. They need no download and show
    that things work, but a score on them says nothing about real text.
    """
    if split not in _SIZES:
        raise ValueError(f"The sample has the splits 'train' and 'test', not {show(split)}.")
    grammar = _Grammar()
    reviews: dict[str, str] = {}  # Distinct texts, so that no test text is also a training text.
    while len(reviews) < sum(_SIZES.values()):
        praise = grammar.chance(0.5)
        review = grammar.review(praise)
        is_mislabelled = grammar.chance(0.03)
        label = "pos" if praise != is_mislabelled else "neg"
        reviews.setdefault(review, label)
    examples = list(reviews.items())
    if split == "train":
        return read(examples[: _SIZES["train"]])
    return read(examples[_SIZES["train"] :])


class _Grammar:
    def __init__(self) -> None:
        self._random = random.Random(0).random  # The one method whose results Python keeps from version to version.

    def chance(self, probability: float) -> bool:
        return self._random() < probability

    def pick(self, options: Sequence[str]) -> str:
        return options[int(self._random() ** 1.3 * len(options))]

    def review(self, praise: bool) -> str:
        agreeing = 1 + int(self._random() ** 2 * 6)
        sentences = [self.opinion(praise) for _ in range(agreeing)]
        sentences += [self.opinion(not praise) for _ in range(agreeing // 3) if self.chance(0.5)]
        sentences += [self.aside() for _ in range(int(self._random() ** 2 * 4))]
        return " ".join(sorted(sentences, key=lambda _: self._random()))

    def opinion(self, praise: bool) -> str:
        things = _PARTS if self.chance(0.6) else _WHOLE
        thing = self.pick(things)
        form = self._random()
        if form < 0.08:
            return f"The {thing} {self.pick(['is not', 'was not', 'was never'])} {self.pick(_ADJECTIVES[not praise])}."
        if form < 0.5:
            return f"The {thing} {self.pick(['is', 'was'])} {self.pick(_DEGREES)}{self.pick(_ADJECTIVES[praise])}."
        if form < 0.7:
            quality = self.pick(_DEGREES) + self.pick(_ADJECTIVES[praise])
            article = "An" if quality[0] in "aeiou" else "A"
            return f"{article} {quality} {self.pick(_WHOLE)}."
        if form < 0.85:
            return f"{self.pick(['I', 'We', 'Everyone'])} {self.pick(_VERBS[praise])} the {thing}."
        return self.pick(_VERDICTS[praise])

    def aside(self) -> str:
        if self.chance(0.5):
            return f"I saw it {self.pick(_TIMES)} with {self.pick(_COMPANY)}."
        return f"The {self.pick(_WHOLE)} is about {self.pick(_PEOPLE)} in {self.pick(_PLACES)}."
