"""The 1,797 handwritten digits that come with scikit-learn, for the other examples."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load():
    """(images, labels) to train on, and 360 more held out. Images are 8 x 8, from 0 to 1."""
    data = load_digits()
    images, labels = (data.images / 16).astype(np.float32), data.target.astype(np.int32)
    x, held_x, y, held_y = train_test_split(
        images, labels, test_size=360, stratify=labels, random_state=0
    )
    return (x, y), (held_x, held_y)


def batches(data, size, steps):
    """Random batches: the same ones on every call."""
    images, labels = data
    rng = np.random.default_rng(0)
    for _ in range(steps):
        chosen = rng.choice(len(labels), size, replace=False)
        yield images[chosen], labels[chosen]


def accuracy(logits, labels):
    return float(np.mean(np.argmax(logits, axis=-1) == labels))
