"""What the words in a name say about the parts of a block."""

import functools
import re

from unifreeze.view.leaf import Part

_WORD = re.compile(r"Mo[Ee]|[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PARTS: dict[Part, re.Pattern[str]] = {
    "attention": re.compile(
        r"\w*(?:attention|attn)s?|(?:self|cross|x)?atten|att|mh[sc]?a|[mg][qs]a"
    ),
    "mlp": re.compile(r"\w*(?:mlp|ffn|feedforward|moe)s?|ff[wd]?|ffwd|(?:swi|ge)glu"),
}
_TWO_WORDS = re.compile(r"feed forward|dense (?:gated )?(?:[rg]elu|act) dense")
_FILLERS = frozenset({"block", "layer", "sublayer", "module", "net", "network", "blocks", "layers"})
_OF_AN_ARRAY = frozenset({"w", "b", "weight", "kernel", "bias"})
_OF_A_LAYER = _OF_AN_ARRAY | {
    "proj",
    "projection",
    "linear",
    "lin",
    "dense",
    "einsum",
    "to",
    "layer",
}
_INPUT = re.compile(r"w?(?:q|k|v|qk|kv|qkv)|quer(?:y|ies)|keys?|values?")
_MLP_LAYER = re.compile(
    r"(?:fc|linear|lin|dense|w|pwconv|pointwise_conv)_?[123]|(?:c_|fc_)(?:fc|proj|in|out)|w_?[io](?:_[01])?"
    r"|(?:w_|linear_)?(?:up|down|gate|gate_up)(?:_proj)?|w_(?:in|out)|dense_4?h_to_4?h"
    r"|(?:\w+_)?(?:inter|intermediate|output)(?:_\w+)?",
    re.IGNORECASE,
)
_ASIDE = re.compile(
    r"heads?|classifier|cls|\w*predict\w*|pool\w*|projector|projection|merger|connector|resampler"
    r"|aligner|adapters?|adaptor|lora|\w*embed\w*|emb|se|squeeze|time|timestep|cond|ada|adaln|\w*norm"
    r"|film|modulat\w+"
)
_RECURRENT = re.compile(r"(?:bi)?(?:lstm|gru|rnn)|hh|ih")
_INNER_NORM = re.compile(r"sub\w*|inner|mid|hidden|heads?|experts?|group")


@functools.lru_cache(maxsize=2**12)
def words(name: str) -> tuple[str, ...]:
    """`("self", "attention")` for `SelfAttention_0` and for `self_attention`."""
    text = " ".join(_WORD.findall(name)).lower()
    return tuple(_TWO_WORDS.sub("mlp", text).split())


@functools.lru_cache(maxsize=2**12)
def named_part(name: str) -> Part | None:
    """What a module or a class with this name is. `attn_norm` and `mlp_head` are neither."""
    last = next((word for word in reversed(words(name)) if word not in _FILLERS), "")
    return next((part for part, pattern in _PARTS.items() if pattern.fullmatch(last)), None)


@functools.lru_cache(maxsize=2**12)
def mentions(name: str, part: Part) -> bool:
    """Whether any of its words is one for the part, as in `cross_attn_image` and `ffn_output`."""
    return any(map(_PARTS[part].fullmatch, words(name)))


def may_be_block(name: str) -> bool:
    """Whether it ends as `AttentionBlock` does, which may be more than the attention."""
    return not _FILLERS.isdisjoint(words(name)[-1:])


@functools.lru_cache(maxsize=2**12)
def inputs(name: str) -> frozenset[str]:
    """Which of `"q"`, `"k"` and `"v"` a layer with this name computes."""
    if name in ("c_attn", "in_proj_weight"):
        return frozenset("qkv")
    found = (word.removeprefix("w") for word in words(name) if _INPUT.fullmatch(word))
    return frozenset(
        "".join(word if len(word) < 4 and word != "key" else word[0] for word in found)
    )


def is_output(name: str) -> bool:
    """Whether an attention's last projection could have this name."""
    rest = [w for w in words(name) if w not in _OF_A_LAYER and not mentions(w, "attention")]
    return rest in (["o"], ["wo"], ["out"], ["output"], ["post"]) or (not rest and "proj" in name)


def is_mlp_layer(name: str) -> bool:
    """Whether it is a usual name for one of an MLP's layers. `linear_1` is only a number."""
    is_numbered = re.fullmatch(r"(?:linear|dense)_\d+", name, re.IGNORECASE)
    return mentions(name, "mlp") or bool(_MLP_LAYER.fullmatch(name) and not is_numbered)


def is_unnamed(name: str) -> bool:
    """Whether it tells only the layer's type or position, as `Dense_0` and `linear_3` do."""
    return _OF_A_LAYER.union(("general", "fc", "layers")).issuperset(words(name))


@functools.lru_cache(maxsize=2**12)
def is_aside(name: str) -> bool:
    """Whether it names something beside the blocks' own work: a head, a projector, an adapter."""
    text = re.sub(r"multi head|^(?:pre|post) ?norm$", "", " ".join(words(name)))
    return any(map(_ASIDE.fullmatch, text.split()))


def is_recurrent(name: str) -> bool:
    return any(map(_RECURRENT.fullmatch, words(name)))


def is_inner_norm(name: str) -> bool:
    """Whether a norm's name says that it works inside a part, as `q_norm` does."""
    return bool(inputs(name)) or any(map(_INNER_NORM.fullmatch, words(name)))


def is_router(name: str) -> bool:
    """Whether a router could have this name. So can the gate of an MLP."""
    found = set(words(name))
    return not found.isdisjoint(("router", "routing", "gate", "gating", "wg")) and not is_shared(
        name
    )


def is_surely_router(name: str) -> bool:
    """Whether nothing but a router has this name."""
    return "router" in words(name) and set(words(name)) <= _OF_A_LAYER | {
        "router",
        "moe",
        "top",
        "k",
    }


def is_experts(name: str) -> bool:
    """Whether it names routed experts, one of them, or one of their arrays."""
    return not is_shared(name) and any(word in ("expert", "experts") for word in words(name))


def is_mixture(name: str) -> bool:
    """Whether it names a whole mixture of experts."""
    return "moe" in words(name) or "mixture" in words(name)


def is_shared(name: str) -> bool:
    return any(word.startswith("share") for word in words(name))


def layer_of_array(name: str) -> str:
    """What a bare weight and its bias have in common: `q` for `wq`, `b_q` and `q_bias`."""
    rest = [x for x in re.split(r"[_\W]", name.lower()) if x not in _OF_AN_ARRAY]
    text = "_".join(rest)
    return text[1:] if re.fullmatch(r"[wb](?:[qkvoig]|qkv|kv|\d+)", text) else text
