"""What the name and the shapes of one layer say about where in a model it runs."""

import enum
import functools
import itertools
import re

from unifreeze.view.node import Family, Node, number
from unifreeze.view.outline import Outline
from unifreeze.view.parts.names import words
from unifreeze.view.stack_names import is_norm_name


class Side(enum.Enum):
    """Of the blocks that a layer is stored beside."""

    BEFORE = enum.auto()
    AFTER = enum.auto()


def _any_word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"\b(?:{pattern})\b")


PLAIN_CONV = ("conv", "conv d")
PLAIN_LINEAR = ("dense", "linear", "fc")
"""The phrases that tell only the type of a layer."""

_HEAD = _any_word(
    r"heads?|classif\w*|logits?|predict\w*|unembed\w*|pooler|aux\w*|fc norm|readout|lm loss"
)
_EARLY = _any_word(
    r"stem|patch\w*|\w*emb(?:ed\w*|s)?|pos|position\w*|tokens?|wte|wpe|rope|registers?|pre|init"
    r"|initial|inputs?|in|first|root block|\w+ root|frontend|feature (?:extractor|projection)"
)
_LATE = _any_word(r"post(?! emb| stem| patch)|final|last|top|out|outputs?|pool|neck|(?:ln|norm) f")
_UNDOING = _any_word(r"decod\w*|de|un|to(?! (?:patch|token) emb)|from")
_RESIZING = _any_word(r"down\w*|\w*sampl\w*|merg\w*|transitions?")
_SHRINKING = _any_word(r"down\w*|merg\w*|pool")
_BATCH_NORM = _any_word(r"bn|gn|(?:batch|group) ?norm\w*")


def phrase(node: Node) -> str:
    """`patch embed` for `PatchEmbed_0` and for `patch_embed`."""
    return " ".join(words(node.own))


def count_of(node: Node) -> int | None:
    """The number that its name ends in."""
    return (number(node.name) or ("", None))[1]


def family_of(node: Node) -> Family:
    """It and its numbered siblings. It is empty for a layer without a number."""
    found = number(node.name)
    return node.parent.families[found[0]] if found and node.parent else {}


def is_named_head(node: Node) -> bool:
    """A `conv_head` only widens the features for the real head."""
    return bool(_HEAD.search(phrase(node))) and phrase(node) != "conv head"


def ends_as_head(node: Node) -> bool:
    """The last word says what a thing is: a `token_classifier` is a head, a `head_token` is not."""
    return bool(_HEAD.fullmatch("".join(words(node.own)[-1:])))


def is_named_resizing(node: Node) -> bool:
    """Whether it is called a downsampling, or something else that stands between stages."""
    return bool(_RESIZING.search(phrase(node)))


def is_named_shrinking(node: Node) -> bool:
    """Whether, in a stage, it is called a downsampling."""
    return bool(_SHRINKING.search(phrase(node)))


def is_named_late(node: Node) -> bool:
    return bool(_LATE.search(phrase(node)))


def is_named_batch_norm(node: Node) -> bool:
    """Whether it is called one of the norms that follow convolutions."""
    return bool(_BATCH_NORM.search(phrase(node)))


def side_by_name(node: Node) -> Side | None:
    """`None` also if its words disagree, as those of `aux_input` and `patch_decoder` do."""
    name = phrase(node)
    is_early = bool(_EARLY.search(name)) or (name == "cls" and not node.children)
    if head := _HEAD.search(name):
        return None if _EARLY.search(name, head.end()) and not ends_as_head(node) else Side.AFTER
    if is_early == is_named_late(node) or (is_early and _UNDOING.search(name)):
        return None
    return Side.BEFORE if is_early else Side.AFTER


class Features:
    """Reads how many features a layer, or a module of layers, takes and gives."""

    def __init__(self, outline: Outline) -> None:
        self._view, self._kinds = outline.view, outline.kinds
        self.widths = functools.cache(self._find_widths)

    def kinds(self, node: Node) -> set[str | None]:
        return set(map(self._kinds.of, self._view.parameters(node)))

    def is_norm(self, node: Node) -> bool:
        is_named = is_norm_name(node) and not self._kinds.matrices(node)
        return is_named or self.kinds(node) == {"norm"}

    def is_lone(self, node: Node) -> bool:
        """Whether it is one linear layer or convolution, with or without a norm."""
        return self._kinds.matrices(node) < 3 and len(self.maps(node)) == 1

    def hides_tie(self, node: Node) -> bool:
        """Whether it uses one matrix twice, perhaps at both ends, and neither time as a table."""
        uses = [x for x in self._view.parameters(node) if self._kinds.matrices(x)]
        return len({x.leaf for x in uses}) < len(uses) and "embedding" not in self.kinds(node)

    def only_convolves(self, node: Node) -> bool:
        """Whether it is made of convolutions, with or without their norms."""
        return self.kinds(node) - {"norm", None} == {"conv"}

    def lengths(self, node: Node) -> frozenset[int]:
        """Its widths, or for bare arrays the lengths of all their axes."""
        shapes = map(self._kinds.in_one_layer, self._view.parameters(node))
        return self.widths(node) or frozenset(itertools.chain(*shapes))

    def maps(self, node: Node) -> list[tuple[int, int]]:
        """How many features each linear layer or convolution under `node` takes and gives.

        A depthwise convolution is left out beside another layer.
        """
        found = []
        for weight in self._view.parameters(node):
            shape, kind = self._kinds.in_one_layer(weight), self._kinds.of(weight)
            is_matrix = len(shape) > 2 if kind == "conv" else kind == "linear" and len(shape) == 2
            if is_matrix and not self._kinds.is_bias(weight):
                leaf = self._view.leaf(weight)
                outputs_first = leaf.order == "out_in" if leaf.info.axes else weight.own == "weight"
                found.append((shape[1], shape[0]) if outputs_first else (shape[-2], shape[-1]))
        return [widths for widths in found if widths[0] > 1] or found

    def ends(self, node: Node) -> tuple[set[int], set[int]]:
        """The widths that its layers take from outside, and those that they give to it.

        One that they both take and give is inside, unless there is no other.
        """
        takes, gives = ({pair[i] for pair in self.maps(node)} for i in (0, 1))
        return takes - gives or takes, gives - takes or gives

    def _find_widths(self, node: Node) -> frozenset[int]:
        """The numbers of features that it works with. A depthwise convolution's 1 is none."""
        norms = (n for n in self._view.parameters(node) if self._kinds.of(n) == "norm")
        lengths = (max(self._kinds.in_one_layer(n), default=1) for n in norms)
        return frozenset(itertools.chain(lengths, *self.maps(node))) - {1}
