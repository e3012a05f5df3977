"""A made-up task: a sentence about a trip becomes a line of JSON.

The held-out examples share no name, city or wording with those for training.
"""

import itertools
import json
import random

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def _examples(names, cities, wordings):
    """Every `(prompt, answer)` that can be made of these, in a fixed random order."""
    examples = []
    for who, city, day, wording in itertools.product(names, cities, DAYS, wordings):
        trip = {"who": who, "city": city, "day": day[:3].lower()}
        examples.append((wording.format(who=who, city=city, day=day) + "\n", json.dumps(trip)))
    random.Random(0).shuffle(examples)
    return examples


TRAINING = _examples(
    ["Anna", "Ben", "Carlos", "Diana", "Emma", "Felix", "Grace", "Hassan", "Ivan", "Julia"],
    ["Paris", "Tokyo", "Cairo", "Lima", "Berlin", "Sydney", "Mumbai", "Toronto", "Rome", "Seoul"],
    [
        "{who} flies to {city} on {day}.",
        "On {day}, {who} arrives in {city}.",
        "{city} is where {who} goes on {day}.",
        "Book {who} a {day} train to {city}.",
        "{day} is when {city} welcomes {who}.",
    ],
)
HELD_OUT = _examples(
    ["Karen", "Leo", "Maya", "Omar", "Peter", "Rosa"],
    ["Madrid", "Nairobi", "Oslo", "Boston", "Dublin", "Vienna"],
    ["We expect {who} in {city} by {day}.", "This {day} a bus to {city} takes {who}."],
)
