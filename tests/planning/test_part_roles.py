"""`@attention`, `@mlp`, `@experts` and `@router`, against selectors that spell the names out."""

import re
import sys

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import unifreeze
from unifreeze import SelectorError

D, F, E, L = 8, 20, 4, 3
ROLES = ("attention", "mlp", "experts", "router")


def array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def dense(takes=D, gives=D):
    return {"kernel": array(takes, gives), "bias": array(gives)}


def norm(width=D):
    return {"scale": array(width), "bias": array(width)}


def squares(names):
    return {name: dense() for name in names.split()}


def pair(up="fc1", down="fc2", width=F):
    return {up: dense(D, width), down: dense(width, D)}


def stack(tree, length, axis=0):
    return jax.tree.map(lambda x: array(*x.shape[:axis], length, *x.shape[axis:]), tree)


def model(block, *, stacked=False):
    layers = stack(block, L) if stacked else [block] * L
    head = {"mlp": pair(), "out": dense(D, 5)}
    return {"embed": {"embedding": array(11, D)}, "layers": layers, "norm": norm(), "head": head}


def chosen(params, spec):
    """The path, slice and size of each piece that trains."""
    rows = unifreeze.plan(params, spec).rows()
    found = {(x["path"], str(x["slice"]), x["size"]) for x in rows if x["group"] == "train"}
    assert found
    return found


def same(params, selector, spelt_out):
    assert chosen(params, f"train {selector}") == chosen(params, f"train {spelt_out}")


def has_none(params, role):
    with pytest.raises(SelectorError, match=r"^there (is|are) no "):
        unifreeze.plan(params, f"train @{role}")


QKVO = squares("q_proj k_proj v_proj o_proj")
NORMS = {"norm1": norm(), "norm2": norm()}
GATED = {"gate_proj": dense(D, F), **pair("up_proj", "down_proj")}
BERT = {
    "attention": {
        "self": squares("query key value"),
        "output": {"dense": dense(), "LayerNorm": norm()},
    },
    "intermediate": {"dense": dense(D, F)},
    "output": {"dense": dense(F, D), "LayerNorm": norm()},
}
FLAT = {
    **{f"w{x}": array(D, D) for x in "qkvo"},
    "bq": array(D),
    "bo": array(D),
    "ln1": norm(),
    "ln2": norm(),
    "w1": array(D, F),
    "b1": array(F),
    "w2": array(F, D),
    "b2": array(D),
}
# Each block, with its attention and its MLP.
BLOCKS = {
    "modules": (
        {"self_attn": {**QKVO, "q_norm": norm(4)}, "mlp": GATED, **NORMS},
        "self_attn",
        "mlp",
    ),
    "norms inside": (BERT, "attention.{self,output.dense}", "{intermediate,output}.dense"),
    "norms first": (
        {"attn": {"norm": norm(), **QKVO}, "ff": {"net": [norm(), dense(D, F), dense(F, D)]}},
        "attn.*_proj",
        "ff.net.{1,2}",
    ),
    "a norm within": (
        {"attn": {**QKVO, "norm": norm()}, "ffn": {**pair(), "norm": norm(F)}, **NORMS},
        "attn",
        "ffn",
    ),
    "sublayers": (
        {
            "sub": [
                {"SelfAttention": squares("q k v o"), "layer_norm": norm()},
                {"EncDecAttention": squares("q k v o"), "layer_norm": norm()},
                {"DenseReluDense": pair("wi", "wo"), "layer_norm": norm()},
            ]
        },
        "sub.*.*Attention",
        "sub.2.DenseReluDense",
    ),
    "bare pair": (
        {"self_attn": QKVO, "encoder_attn": QKVO, **pair(width=D), **NORMS},
        "*_attn",
        "{fc1,fc2}",
    ),
    "unnamed pair": ({"attn": QKVO, **pair("Dense_0", "Dense_1"), **NORMS}, "attn", "Dense_*"),
    "flat arrays": (FLAT, "{wq,wk,wv,wo,bq,bo}", "{w1,w2,b1,b2}"),
    "two ends called wo": (
        {**squares("query key value out"), **pair("wi", "wo"), **NORMS},
        "{query,key,value,out}",
        "{wi,wo}",
    ),
    "prefixes": (
        {**squares("attn_q attn_k attn_v attn_out"), **pair("ffn", "ffn_output"), **NORMS},
        "attn_*",
        "ffn*",
    ),
    "output outside": (
        {"attn": squares("q k v"), "proj": dense(), "mlp": pair(), **NORMS},
        "{attn,proj}",
        "mlp",
    ),
    "single layers": ({"attn": dense(), "mlp": dense(), **NORMS}, "attn", "mlp"),
    "plain names": ({"mixer": QKVO, "channels": GATED, **NORMS}, "mixer", "channels"),
    "named for its attention": (
        {"AttentionBlock_0": {"mha": QKVO, **pair("Dense_0", "Dense_1"), **NORMS}},
        "*.mha",
        "*.Dense_*",
    ),
    "adapters and biases of position": (
        {
            "attn": {**QKVO, "position_mlp": {"fc1": dense(2, F), "fc2": dense(F, 3)}},
            "adapter": pair("down", "up", 2),
            "mlp": pair(),
            **NORMS,
        },
        "attn",
        "mlp",
    ),
}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_the_parts_of_a_block_in_each_spelling(name, stacked):
    block, attention, mlp = BLOCKS[name]
    params = model(block, stacked=stacked)
    same(params, "@attention", f"layers[:].{attention}")
    same(params, "@mlp", f"layers[:].{mlp}")
    same(params, "layers[-2:].@mlp", f"layers[-2:].{mlp}")
    has_none(params, "experts")
    has_none(params, "router")


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("name", "selector", "spelt_out"),
    [
        ("modules", "@attention.{q,v}_proj", "**.{q,v}_proj"),
        ("modules", "@attention.@linear", "**.self_attn.*_proj"),
        ("modules", "@attention.@norm", "**.q_norm"),
        ("modules", "@blocks[-1].@mlp.@bias", "layers[-1].mlp.*.bias"),
        ("modules", "**.up_proj.@mlp", "**.up_proj"),
        ("norms inside", "@attention.output", "**.attention.output.dense"),
        ("norms inside", "@attention.**.query", "**.query"),
        ("norms inside", "@mlp.output.dense.bias", "layers[:].output.dense.bias"),
        ("norms inside", "@attention.@bias", "**.attention.{self.*,output.dense}.bias"),
        ("bare pair", "@mlp.fc2", "layers[:].fc2"),
        ("bare pair", "@blocks[1].@mlp.*.weight[:, :2]", "layers[1].fc*.weight[:, :2]"),
        ("flat arrays", "@attention.wq", "**.wq"),
    ],
)
def test_steps_go_on_as_from_a_module(name, selector, spelt_out, stacked):
    same(model(BLOCKS[name][0], stacked=stacked), selector, spelt_out)


def test_a_step_cannot_leave_the_part():
    with pytest.raises(SelectorError, match="nothing matches"):
        unifreeze.plan(model(BERT), "train @mlp.attention")
    with pytest.raises(SelectorError, match="nothing matches"):
        unifreeze.plan(model(BERT), "train @attention.@norm")


def test_towers_with_other_spellings_and_a_projector():
    params = {
        "encoder": {"layers": [BERT] * 2},
        "multi_modal_projector": {"mlp": pair(), "attn": QKVO},
        "decoder": {
            "layers": [{"attn": QKVO, **pair()}, {"mamba": {"conv": conv()}, "mlp": GATED}]
        },
    }
    of_decoder = "decoder.layers.0.fc*, decoder.layers.1.mlp"
    same(params, "@mlp", f"encoder.layers.*.{{intermediate,output}}.dense, {of_decoder}")
    same(params, "decoder.@mlp", of_decoder)
    same(params, "decoder.@attention", "decoder.**.attn")
    same(params, "decoder.@blocks[:].@attention", "decoder.**.attn")


def conv(window=3, takes=D, gives=D):
    return {"kernel": array(window, window, takes, gives)}


def test_networks_without_such_parts():
    squeeze = {"fc1": conv(1, D, 2), "fc2": conv(1, 2, D)}
    inverted = {"expand": conv(1, D, F), "conv": conv(3, F, F), "project": conv(1, F, D)}
    for layers in ([{"conv": conv(), "se": squeeze}] * 2, [inverted] * 2, [dense()] * 4):
        for role in ROLES:
            has_none({"layers": layers, "head": dense(D, 5)}, role)


def test_definitions_win_and_build_on_the_role():
    params = model(BERT)
    assert chosen(params, "@mlp = head; train @mlp") == chosen(params, "train head")
    more = "@mlp = @mlp, head.mlp; train"
    assert chosen(params, f"{more} @mlp") == chosen(params, "train @mlp, head.mlp")
    assert chosen(params, f"{more} layers[1].@mlp") == chosen(params, "train layers[1].@mlp")


EXPERT = pair("w1", "w2")
FUSED = {"gate_up_proj": array(E, D, 2 * F), "down_proj": array(E, F, D)}
GATE = {"kernel": array(D, E)}
SHARED = {"shared_expert": GATED, "shared_expert_gate": dense(D, 1)}
FAMILY = {f"expert_{i}": EXPERT for i in range(E)}
# Each mixture, with its router, all its experts, and expert {}.
MIXTURES = {
    "listed": ({"gate": GATE, "experts": [EXPERT] * E, **SHARED}, "gate", "experts", "experts.{}"),
    "family": ({"router": GATE, **FAMILY}, "router", "expert_*", "expert_{}"),
    "family inside": ({"router": GATE, "experts": FAMILY}, "router", "experts", "*.expert_{}"),
    "stacked": (
        {"gate": GATE, "experts": stack(EXPERT, E), **SHARED},
        "gate",
        "experts",
        "experts.*.*[{}]",
    ),
    "fused": ({"gate": GATE, "experts": FUSED}, "gate", "experts", "experts.*[{}]"),
    "bare arrays": ({"gate": GATE, **FUSED}, "gate", "*_proj", "*_proj[{}]"),
    "bare layers": ({"router": GATE, **stack(EXPERT, E)}, "router", "w*", "w*.*[{}]"),
    "unnamed": (
        {"Dense_0": GATE, **{f"MLP_{i}": EXPERT for i in range(E)}},
        "Dense_0",
        "MLP_*",
        "MLP_{}",
    ),
}


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("name", MIXTURES)
def test_experts_and_their_router_in_each_form(name, stacked):
    mixture, router, experts, one = MIXTURES[name]
    params = model({"attn": QKVO, "moe": mixture, **NORMS}, stacked=stacked)
    same(params, "@mlp", "**.moe")
    same(params, "@router", f"**.moe.{router}")
    same(params, "@mlp.@experts", f"**.moe.{experts}")
    same(params, "@experts[2]", f"layers[:].moe.{one.format(2)}")
    same(params, "@blocks[1].@experts[-1]", f"layers[1].moe.{one.format(E - 1)}")


@pytest.mark.parametrize("name", ["listed", "family", "family inside", "stacked", "bare layers"])
def test_a_name_after_experts_goes_into_each(name):
    params = model({"attn": QKVO, "mlp": MIXTURES[name][0]})
    same(params, "@experts.w1", "**.w1")
    assert sum(size for *_, size in chosen(params, "train @experts[[0, 2]].w2.bias")) == L * 2 * D


def test_experts_beside_the_attention_and_dense_blocks_between():
    sparse = {"attn": QKVO, "router": GATE, "experts": [EXPERT] * E, **NORMS}
    gated = {"attn": QKVO, "mlp": {"gate": dense(D, F), **pair("up", "down")}, **NORMS}
    params = {"layers": [gated, sparse]}
    same(params, "@mlp", "layers.0.mlp, layers.1.{router,experts}")
    same(params, "@router", "layers.1.router")
    same(params, "@blocks[:].@mlp.@experts[0]", "layers.1.experts.0")


def test_experts_in_layers_that_are_stacked_on_axis_one():
    moe = {"gate": stack(GATE, L, 1), **stack(FUSED, L, 1)}
    params = {"layers": {"attn": stack(QKVO, L, 1), "MoeBlock_0": moe}, "head": dense(D, 5)}
    declared = "stacked layers axis 1; train"
    expected = chosen(params, f"{declared} layers.MoeBlock_0.*_proj[2]")
    assert chosen(params, f"{declared} @experts[2]") == expected


UNNAMED = {**{f"Dense_{i}": dense() for i in range(4)}, **pair("Dense_4", "Dense_5")}
# Each block, with the role that is in doubt and what the offered line adds to the sure blocks.
DOUBTS = {
    "unnamed attention": (UNNAMED, "attention", "Dense_{0,1,2,3}"),
    "unnamed mlp": (UNNAMED, "mlp", "Dense_{4,5}"),
    "unnamed and square": ({"attn": QKVO, **squares("Dense_0 Dense_1")}, "mlp", "Dense_*"),
    "a scale and a shift": (
        {"attn": QKVO, "Dense_0": dense(D, 2 * D), **pair("Dense_1", "Dense_2", 4 * D)},
        "mlp",
        "Dense_{1,2}",
    ),
    "half a name": (
        {"attn": QKVO, **pair("intermediate", "back"), "x": dense()},
        "mlp",
        "{i*,back}",
    ),
    "a third matrix": ({"attn": QKVO, **pair("w1", "w2"), "v1": dense(D, F)}, "mlp", "{w1,w2,v1}"),
    "a stray bias": ({**FLAT, "b_up": array(F)}, "mlp", "{w1,w2,b1,b2,b_up}"),
    "a fifth projection": ({**QKVO, "g_proj": dense(), "mlp": pair()}, "attention", "*_proj"),
    "a gate on channels": ({"attn": {"a": conv(1), "b": conv(1)}}, "attention", "attn"),
    "hidden experts": ({"moe": {"router": GATE, "all": array(E * F, D)}}, "experts", "moe.all"),
    "two gates": (
        {"moe": {"gate_a": GATE, "gate_b": GATE, "experts": FUSED}},
        "router",
        "moe.gate_*",
    ),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_one_unclear_block_is_an_error_that_offers_a_line(name):
    block, role, meant = DOUBTS[name]
    sure = {"attn": QKVO, "mlp": MIXTURES["fused"][0]}
    params = {"layers": [sure, block, sure, block]}
    for selector in (f"@{role}", f"@{role}?", f"@blocks[:].@{role}"):
        with pytest.raises(SelectorError, match="in doubt") as error:
            unifreeze.plan(params, f"train {selector}")
    with_it, _ = re.findall(rf"^    (@{role} = .*)", str(error.value), re.MULTILINE)
    expected = chosen(params, f"train layers[::2].@{role}, layers[1::2].{meant}")
    assert chosen(params, f"{with_it}; train @{role}") == expected


def test_haiku_layers_that_lie_side_by_side():
    def forward(x):
        for _ in range(2):
            x = hk.MultiHeadAttention(2, 4, w_init=jnp.zeros)(x, x, x)
            x = hk.LayerNorm(-1, True, True)(hk.Linear(D)(hk.Linear(F)(x)))
        return hk.Linear(5, name=head)(x)

    def shapes():
        return jax.eval_shape(
            lambda: hk.transform(forward).init(jax.random.key(0), jnp.ones((1, D)))
        )

    head = "head"
    same(shapes(), "@attention", "multi_head_attention[:]")
    same(shapes(), "@mlp", "linear[:]")
    head = None
    with pytest.raises(SelectorError, match="in doubt") as error:
        unifreeze.plan(shapes(), "train @mlp")
    line = str(error.value).splitlines()[-1]
    assert chosen(shapes(), f"{line}; train @mlp") == chosen(shapes(), "train linear[:4]")


def test_haiku_experts_whose_first_has_no_number():
    names = ["router", "expert/up", "expert/down", "expert_1/up", "expert_1/down"]
    shapes = [(D, 2), (D, F), (F, D), (D, F), (F, D)]
    params = {
        f"moe/{name}": {"w": array(*shape)} for name, shape in zip(names, shapes, strict=True)
    }
    same(params, "@experts", "expert[:]")
    same(params, "@experts[0].up", "expert[0].up")


def test_linen_with_its_own_names():
    class MlpBlock(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(D)(nn.Dense(D)(x))

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.MultiHeadDotProductAttention(2, normalize_qk=True)(nn.LayerNorm()(x))
            return MlpBlock()(nn.LayerNorm()(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            scan = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=L
            )
            return MlpBlock()(scan()(x, None)[0])

    params = jax.eval_shape(lambda: Model().init(jax.random.key(0), jnp.ones((1, D))))
    same(params, "@attention", "**.MultiHead*")
    same(params, "@blocks[-1].@mlp", "ScanBlock_0[-1].MlpBlock_0")
    same(params, "@mlp", "ScanBlock_0.MlpBlock_0")


def test_types_speak_in_equinox():
    def block(key):
        attention = eqx.nn.MultiheadAttention(2, D, key=key)
        return {"first": attention, "second": eqx.nn.MLP(D, D, D, 2, key=key)}

    params = {"layers": [eqx.filter_eval_shape(block, jax.random.key(0))] * 2}
    same(params, "@attention", "**.first")
    same(params, "@mlp", "**.second")


@pytest.mark.parametrize("name", ["mlp", "net"])
def test_not_every_equinox_mlp_is_that_of_its_block(name):
    def block(key):
        widths = {name: (D, D, F), "film": (4, 2 * D, D), "a": (D, 2 * D, D), "b": (D, 6 * D, D)}
        return {"attn": QKVO} | {x: eqx.nn.MLP(*widths[x], 1, key=key) for x in widths}

    params = {"layers": [eqx.filter_eval_shape(block, jax.random.key(0))] * 2}
    same(params, "@mlp", f"**.{name}")


def test_types_speak_in_nnx():
    class Pair(nnx.Module):
        def __init__(self):
            self.a, self.b = (nnx.Linear(D, D, rngs=nnx.Rngs(0)) for _ in range(2))

    class TinyAttention(Pair): ...

    class TinyMLP(Pair): ...

    params = nnx.eval_shape(
        lambda: nnx.List([nnx.Dict(mixer=TinyAttention(), net=TinyMLP()) for _ in range(2)])
    )
    same(params, "@attention", "*.mixer")
    same(params, "@mlp", "*.net")
    with pytest.raises(SelectorError, match="in doubt"):
        unifreeze.plan(nnx.state(params), "train @mlp")


def flat_model(n):
    attentions = {f"attention_{i}": squares("q k v o") for i in range(n)}
    return attentions | {f"Dense_{i}": dense(*[(D, F), (F, D)][i % 2]) for i in range(2 * n)}


def many_experts(n):
    return {"layers": [{"attn": QKVO, "router": dense(D, n), "experts": [EXPERT] * n}] * 2}


@pytest.mark.parametrize("make", [flat_model, many_experts, lambda n: {"layers": [BERT] * n}])
def test_the_work_is_linear(make):
    def calls(n):
        params, counted = make(n), []
        sys.setprofile(lambda *_: counted.append(None))
        try:
            unifreeze.plan(params, "train *.@attention, *.@mlp")
        finally:
            sys.setprofile(None)
        return len(counted)

    assert calls(40) < 4.4 * calls(10)


def test_defined_roles_meet_a_part_that_is_less_than_a_module():
    params = model(BERT)
    expected = chosen(params, "train **.attention.{self,output.dense}")
    assert chosen(params, "@linear = @linear, head; train @attention.@linear") == expected
    expected = chosen(params, "train layers.0.output.dense")
    assert chosen(params, "@mlp = @mlp, head; train layers.0.output.@mlp") == expected


def test_the_summary_pins_a_part_that_is_less_than_a_module():
    params = model(BERT)
    line = str(unifreeze.summary(params, "train @mlp")).splitlines()[-1].strip()
    assert line.startswith("@mlp = ")
    assert chosen(params, f"{line}; train @mlp") == chosen(params, "train @mlp")
