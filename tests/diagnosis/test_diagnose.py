"""What `diagnose` reports of losses in plain JAX, and what it must leave alone."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import unifreeze
from unifreeze import SpecError


def shape(*lengths, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(lengths, dtype)


def layer(*lengths):
    return {"kernel": shape(*lengths, 4, 4), "bias": shape(*lengths, 4)}


def dense(x, layer):
    return jnp.tanh(x @ layer["kernel"] + layer["bias"])


def problems(loss, params, spec, *args, **options):
    return unifreeze.diagnose(loss, params, spec, *(args or [shape(2, 4)]), **options).problems


def fix(problem):
    return re.search(r"'((?:freeze|@blocks =) [^']*)'", problem)[1]


def scan(x, stack, **options):
    return lax.scan(lambda x, layer: (dense(x, layer), None), x, stack, **options)[0]


def each(pick, stack):
    return jax.tree.map(pick, stack)


def with_backward(backward):
    function = jax.custom_vjp(lambda y: y)
    function.defvjp(lambda y: (y, None), lambda _, g: (backward(g),))
    return function


def in_carry(x, y, kept):
    return lax.scan(lambda both, _: ((jnp.sin(both[0]), both[1] * y), None), (x, x), length=600)[0][
        kept
    ]


def in_while(x, y):
    return lax.while_loop(lambda x: x.sum() < 9, lambda x: x + lax.stop_gradient(y), x)


def on_devices(function):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))


CUT_OFF = {
    "discarded": lambda x, y: x,
    "stop_gradient": lambda x, y: lax.stop_gradient(y),
    "argmax": lambda x, y: x[y.argmax(0)],
    "integers": lambda x, y: y.astype(int) * 1.0,
    "comparison": lambda x, y: jnp.where(y > 0, x, 0),
    "zero": lambda x, y: x + 0.0 * y,
    "jit": jax.jit(lambda x, y: (x, y)[0]),
    "remat": jax.checkpoint(lambda x, y: x * lax.stop_gradient(y)),
    "cond": lambda x, y: lax.cond(y.sum() > 0, lambda x, y: x, lambda x, y: -x, x, y),
    "carry": lambda x, y: in_carry(x, y, 0),
    "while": in_while,
    "custom_vjp": lambda x, y: with_backward(jnp.zeros_like)(y),
    "shard_map": lambda x, y: on_devices(lambda both: both[:, 0])(jnp.stack([x, y], 1)),
}
REACHED = {
    "one branch": lambda x, y: lax.cond(x.sum() > 0, lambda x, y: x, lambda x, y: y, x, y),
    "carry": lambda x, y: in_carry(x, y, 1),
    "straight through": lambda x, y: y + lax.stop_gradient(y.round() - y),
    "a gradient of its own": lambda x, y: with_backward(jnp.ones_like)(y),
    "a blank constant": lambda x, y: y * np.zeros((2, 4), np.float32),
    "sorted": lambda x, y: jnp.sort(y)[:, 0],
    "shard_map": lambda x, y: on_devices(lambda both: both[:, 1])(jnp.stack([x, y], 1)),
}


def two_layers(use):
    def loss(params, x):
        x = dense(x * np.arange(4, dtype="f"), params["first"])
        return use(x, y := dense(x, params["second"])).sum() + x.sum(), y

    return loss, {"first": layer(), "second": layer()}


@pytest.mark.parametrize("name", CUT_OFF)
def test_no_gradient(name):
    use = CUT_OFF[name]
    loss, params = two_layers(lambda x, y: use(lax.stop_gradient(x), y))
    [problem] = problems(loss, params, "train **", has_aux=True)
    assert fix(problem) == "freeze second"
    assert ("not computed from" in problem) == (name in ("discarded", "jit", "carry"))


@pytest.mark.parametrize("use", REACHED)
def test_a_gradient_on_any_path_is_enough(use):
    assert problems(*two_layers(REACHED[use]), "train **", has_aux=True) == []


def test_the_fix_freezes_exactly_the_layers_whose_real_gradient_is_zero():
    def loss(params, x):
        x = scan(x, each(lambda w: w[:2], params["early"]))
        x = scan(x, each(lambda w: w[::2], params["strided"]))
        x = dense(x, each(lambda w: w[::-1][0], params["picked"]))
        outputs = lax.scan(lambda x, layer: (dense(x, layer),) * 2, x, params["tapped"])[1]
        x = jax.vmap(dense, (None, 0))(outputs[1], params["members"])[2]
        x = dense(x, each(lambda w: w.reshape(3, 2, *w.shape[1:])[1, 0], params["grouped"]))
        return dense(x, params["listed"][0]).sum()

    stacks = dict.fromkeys(("early", "strided", "picked", "tapped", "members"), layer(5))
    random = np.random.default_rng(0)
    shapes = {**stacks, "grouped": layer(6), "listed": [layer()] * 4}
    params, x = each(lambda x: random.normal(size=x.shape).astype("f") / 2, (shapes, shape(2, 4)))
    fixes = [fix(problem) for problem in problems(loss, shapes, "train **")]
    assert "freeze listed[1:4]" in fixes and "strided[[1, 3]]" in "".join(fixes)
    assert not any("no gradient" in problem for problem in problems(loss, shapes, fixes))

    tx = unifreeze.optimizer(shapes, fixes, optax.sgd(1.0))
    ones = each(np.ones_like, params)
    trains, grads = jax.jit(
        lambda params, x: (tx.update(ones, tx.init(params))[0], jax.grad(loss)(params, x)),
        compiler_options={"xla_backend_optimization_level": 0},
    )(params, x)
    for own, grad in zip(jax.tree.leaves(trains), jax.tree.leaves(grads), strict=True):
        np.testing.assert_array_equal(np.asarray(own) != 0, np.asarray(grad) != 0)


@pytest.mark.parametrize(
    ("spec", "unread"),
    [
        ("train **", None),
        ("train positions.weight[:2]", None),
        ("train positions.weight[1:5]", "positions.weight[2:5]"),
        ("train positions.weight[-4:]", "positions.weight[996:1000]"),
        ("train head.weight[:, 2:]", "head.weight[:, 3:4]"),
    ],
)
def test_rows_that_a_static_slice_never_reads(spec, unread):
    def loss(params, x):
        return (x.T @ params["positions"]["embedding"][:2] @ params["head"]["kernel"])[:, :3].sum()

    params = {"positions": {"embedding": shape(1000, 4)}, "head": {"kernel": shape(4, 4)}}
    assert list(map(fix, problems(loss, params, spec))) == [f"freeze {unread}"] * bool(unread)


def squares(tree):
    return sum((w**2).sum() for w in jax.tree.leaves(tree))


@pytest.mark.parametrize("penalty", [squares, lambda p: jnp.abs(p["head"]["kernel"] + 1).sum()])
def test_a_layer_that_only_a_penalty_reads(penalty):
    params = {"body": layer(), "head": layer() if penalty is squares else {"kernel": shape(4, 4)}}
    [problem] = problems(lambda p, x: dense(x, p["body"]).sum() + 0.1 * penalty(p), params, "")
    assert fix(problem) == "freeze head" and "penalty" in problem


def test_a_term_of_its_own_is_no_sign_of_a_penalty():
    def loss(params, x):
        on_batch = (x @ params["body"]["kernel"] + params["body"]["bias"]).sum()
        on_constant = (np.ones((2, 4), "f") @ params["closed"]["kernel"]).sum()
        on_grid = (jnp.arange(4.0) @ params["grid"]["kernel"]).sum()
        return on_batch + on_constant + on_grid + squares(params)

    matrix = {"kernel": shape(4, 4)}
    params = {"body": layer(), "closed": matrix, "grid": matrix}
    assert problems(loss, params | {"temperature": shape(), "prior": shape(4, 4)}, "") == []
    assert problems(lambda params, x: squares(params), params, "") == []


@pytest.mark.parametrize("spec", ["train [1:]", "train **"])
def test_the_fix_for_a_model_that_is_one_array(spec):
    [problem] = problems(lambda p, x: lax.stop_gradient(p).sum(), shape(3, 2), spec)
    assert not any(unifreeze.plan(shape(3, 2), [spec, fix(problem)]).trained)


def test_a_rule_that_the_spec_has_already_is_to_be_moved():
    with pytest.warns(unifreeze.SpecWarning, match="does nothing"):
        [problem] = problems(*two_layers(lambda x, y: x), "freeze second; train **", has_aux=True)
    assert "move the rule 'freeze second' to the end" in problem


LISTED = {"stem": layer(), "blocks": [layer()] * 4, "head": layer()}
STACKED = LISTED | {"blocks": layer(4)}


def running(*order):
    def loss(params, x):
        x = dense(x, params["stem"])
        for i in order:
            x = dense(x, params["blocks"][i])
        penalty = sum(jnp.vdot(w, w) for w in jax.tree.leaves(params))
        return dense(x, params["head"]).sum() + penalty

    return loss


@pytest.mark.parametrize(
    ("spec", "depends"),
    [
        ("train @blocks[-2:]", True),
        ("freeze @blocks[[0, 1]]", True),
        ("train ** except @blocks[0].weight", True),
        ("train {head,@blocks[-1]}", True),
        ("@top = @blocks[-1]; train @top", True),
        ("train **; set @blocks[-1] lr 0.5", True),
        ("train ** decay 0.5", True),
        ("train @bias decay 0.5", True),
        ("train blocks[:] decay 0.5", True),
        ("train ** layerwise 0.5", True),
        ("train blocks[-1]", True),
        ("freeze blocks[:-1]", True),
        ("freeze blocks[-1]", False),
        ("train blocks[2:]", False),
        ("train @blocks[:], @head", False),
        ("@unused = @blocks[-1]; train @blocks", False),
        ("train head layerwise 0.5", False),
    ],
)
def test_the_order_counts_only_where_the_spec_depends_on_it(spec, depends):
    found = problems(running(3, 2, 1, 0), LISTED, spec)
    assert ["but they run as" in problem for problem in found] == [True] * depends


def test_blocks_in_order_or_shared_or_swapped_to_no_effect():
    assert problems(running(0, 1, 2, 3), LISTED, "train ** layerwise 0.5") == []
    assert problems(running(0, 1, 2, 3, 0, 1, 2, 3), LISTED, "train @blocks[-1]") == []
    assert problems(running(1, 0, 2, 3), LISTED, "train @blocks[-2:]") == []


def test_parallel_blocks():
    def loss(params, x):
        return sum(dense(x, block) for block in params["blocks"][::-1]).sum()

    assert problems(loss, LISTED, "train @blocks[-1]") == []


def test_the_line_that_is_offered_counts_listed_blocks_as_they_run():
    [problem] = problems(running(0, 3, 1, 2), LISTED, "train @blocks[-1]")
    spec = [fix(problem), "train @blocks[-1]"]
    assert unifreeze.mask(LISTED, spec) == unifreeze.mask(LISTED, "train blocks[2]")
    assert problems(running(0, 3, 1, 2), LISTED, spec) == []


def rates(spec):
    rows = unifreeze.plan(LISTED, spec).rows()
    return [row["rate"] for row in rows if re.fullmatch(r"blocks.*weight", row["path"])]


@pytest.mark.parametrize(
    ("spec", "verb", "expected"),
    [
        ("train blocks[-1]", "add", [1, None, None, None]),
        ("train blocks[:] decay 0.5", "add", [1, 0.5, 0.25, 0.125]),
        ("@blocks = blocks[:]; train @blocks[-1]", "replace", [1, None, None, None]),
        ("@blocks = blocks.3, blocks.2, blocks.1, blocks.0; train blocks[-1]", "write", None),
    ],
)
def test_following_the_words_of_the_fix_counts_the_blocks_as_they_run(spec, verb, expected):
    [problem] = problems(running(3, 2, 1, 0), LISTED, spec)
    assert f"order, {verb} " in problem and ("own numbers" in problem) == ("decay" not in spec)
    *lines, rule = spec.split("; ")
    for new, old in re.findall("write '(.*?)' for '(.*?)'", problem):
        rule = rule.replace(old, new)
    if verb == "write":
        assert "@blocks =" not in problem and rates([*lines, rule]) == rates("train blocks[0]")
    else:
        assert rates([fix(problem), rule]) == expected


@pytest.mark.parametrize("step", [1, -1])
def test_weights_that_are_merged_before_they_are_applied(step):
    def loss(params, x):
        for block in params["blocks"][::step]:
            x = x @ (block["kernel"] + block["a"] @ block["b"])
        return x.sum()

    params = {"blocks": [{"kernel": shape(4, 4), "a": shape(4, 2), "b": shape(2, 4)}] * 2}
    found = problems(loss, params, "train @blocks[-1]")
    assert ["run as blocks.1, blocks.0." in x for x in found] == [True] * (step < 0)


@pytest.mark.parametrize("wrapped", [lambda fn: fn, jax.jit], ids=["plain", "jit"])
def test_a_backward_pass_inside_the_loss_says_nothing_of_the_order(wrapped):
    def loss(params, x, step):
        def energy(x):
            x = functools.reduce(dense, params["blocks"][::step], x)
            return (x @ params["head"]["kernel"]).sum()

        return squares(jax.grad(wrapped(energy))(x))

    params = {"blocks": [layer()] * 2, "head": {"kernel": shape(4, 1)}}
    assert problems(loss, params, "train @blocks[-1], @head", step=1) == []
    [problem] = problems(loss, params, "train @blocks[-1], @head", step=-1)
    assert "run as blocks.1, blocks.0." in problem


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_stack_runs_backwards_if_it_is_flipped_or_the_scan_is_reversed(flipped, reverse):
    def loss(params, x):
        stack = each(lambda w: w[::-1], params["blocks"]) if flipped else params["blocks"]
        return scan(x, stack, reverse=reverse).sum()

    found = [x for x in problems(loss, STACKED, "train @blocks[-1]") if "run as" in x]
    assert len(found) == (flipped != reverse)
    for problem in found:
        spec = [fix(problem), "train @blocks[-1]"]
        assert unifreeze.partition(STACKED, spec) == unifreeze.partition(STACKED, "train blocks[0]")
        assert not any("run as" in x for x in problems(loss, STACKED, spec))


def test_a_head_counts_only_if_the_spec_uses_it():
    def loss(params, x):
        return dense(scan(dense(x, params["head"]), params["blocks"]), params["stem"]).sum()

    [problem] = problems(loss, STACKED, "freeze @head")
    assert "'blocks', 'stem'" in problem
    assert problems(loss, STACKED, "@head = stem; train @head") == []
    assert problems(loss, STACKED, "train head") == []


@pytest.mark.parametrize(
    ("spec", "order", "later"),
    [
        ("@head = head; train @head", "0 1 head", None),
        ("@head = head; @blocks = blocks[:]; train @head", "0 1 head", None),
        ("@head = head; train @head", "0 head 1", "'blocks.1'"),
        ("@head = head; @blocks = blocks[:]; train @head", "head 0 1", "'blocks'"),
        ("@head = head; train @head, judge", "0 1 head", "'judge.layers'"),
    ],
)
def test_a_declared_head_may_feed_a_frozen_network_but_not_the_blocks(spec, order, later):
    def loss(params, x):
        layers = [params["blocks"][int(i)] if i.isdigit() else params[i] for i in order.split()]
        return functools.reduce(dense, [*layers, *params["judge"]["layers"]], x).sum()

    params = {"blocks": [layer()] * 2, "head": layer(), "judge": {"layers": [layer()] * 3}}
    found = problems(loss, params, spec)
    assert [f"goes on into {later}. Change" in x for x in found] == [True] * bool(later)


def test_a_head_may_feed_the_next_turn_or_another_network():
    def network(x, params):
        return dense(scan(dense(x, params["stem"]), params["blocks"]), params["head"])

    assert problems(lambda p, x: network(network(x, p), p).sum(), STACKED, "train @head") == []
    both = {"actor": STACKED, "critic": STACKED}

    def value(params, x):
        return network(network(x, params["actor"]), params["critic"]).sum()

    assert problems(value, both, "train actor.@head") == []


def test_a_loop_over_indices_runs_dense_and_a_sliced_bias_is_no_problem():
    def loss(params, x):
        x = lax.fori_loop(0, 4, lambda i, x: dense(x, each(lambda w: w[i], params["blocks"])), x)
        return dense(x, params["head"]).sum()

    [problem] = problems(loss, STACKED, "train @blocks[-1], head.bias[-1]")
    assert "'blocks.weight' trains" in problem and "Scan over the stack" in problem


def advanced(stats, x, momentum=0.9):
    batch = {"mean": x.mean(0), "var": x.var(0)}
    return {name: momentum * stats[name] + (1 - momentum) * batch[name] for name in stats}


@pytest.mark.parametrize(
    ("aux", "named"),
    [
        (lambda moved, held: {"new": {"bn": moved}}, "bn"),
        (lambda moved, held: {"inner": {"bn": moved}, "bn": held}, "body.inner.bn"),
        (lambda moved, held: (1, {"body": {"plain_bn": moved}}), "body.plain_bn"),
        (lambda moved, held: {"ours": {"bn": held}, "theirs": {"bn": moved}}, None),
        (lambda moved, held: {"bn": each(lambda s: jnp.stack([s, s]).mean(0), held)}, None),
        (lambda moved, held: {"bn": each(jnp.sum, moved), "body": {"output": moved}}, None),
    ],
    ids=[
        "other keys",
        "part of the model",
        "no parameters",
        "another network",
        "averaged",
        "metrics",
    ],
)
def test_whose_statistics_an_auxiliary_result_holds(aux, named):
    def loss(params, x, stats):
        return dense(x, params["head"]).sum(), aux(advanced(stats, x), stats)

    norm = {"scale": shape(4), "bias": shape(4)}
    params = {"bn": norm, "body": {"inner": {"bn": norm}}, "head": layer()}
    stats = {"mean": shape(4), "var": shape(4)}
    found = problems(loss, params, "train head", shape(2, 4), stats, has_aux=True)
    assert [f"frozen in '{named}'" in problem for problem in found] == [True] * bool(named)


def test_a_momentum_of_one_holds_the_statistics():
    def loss(params, x, stats, momentum):
        return dense(x, params["head"]).sum(), {"bn": advanced(stats, x, momentum)}

    params = {"bn": {"scale": shape(4), "bias": shape(4)}, "head": layer()}
    args = shape(2, 4), {"mean": shape(4), "var": shape(4)}
    found = [problems(loss, params, "train head", *args, x, has_aux=True) for x in (1.0, 0.0)]
    assert list(map(len, found)) == [0, 1]


def test_a_master_copy_in_a_groups_own_optimizer():
    loss, params = two_layers(lambda x, y: y)
    params = each(lambda x: x.update(dtype=jnp.bfloat16), params)
    copying = unifreeze.optimizer(params, "train first", optax.sgd(1), master=jnp.float32)
    transforms = {"wide": copying, "train": optax.sgd(1)}
    spec = "train first as wide; train second"
    [problem] = problems(loss, params, spec, transforms=transforms, has_aux=True)
    assert "in 'second' is bfloat16" in problem


def test_arguments_that_cannot_be_shapes():
    def loss(params, x, ids, mask):
        return dense(x, params)[mask].sum() * len(ids[0])

    ids, mask = np.array(["a", "b"]), np.array([True, False])
    with pytest.raises(SpecError, match="close over it"):
        problems(loss, layer(), "", shape(2, 4), ids, mask)
    assert problems(functools.partial(loss, mask=mask), layer(), "", shape(2, 4), ids) == []


def test_odd_keys_and_python_numbers():
    params = {"used": 1.0, "a\n<b>": {"w": np.ones(2)}}
    [problem] = problems(lambda p, name, *, n: p["used"] * len(name) * n, params, "", "text", n=2)
    assert "\n" not in problem
    assert unifreeze.mask(params, fix(problem)) == {"used": True, "a\n<b>": {"w": False}}


def test_mistakes_in_the_call():
    loss = running(0, 1, 2, 3)
    with pytest.raises(SpecError, match="takes the loss first"):
        unifreeze.diagnose(LISTED, loss, "train head")
    with pytest.raises(SpecError, match="comes from on_parts"):
        problems(unifreeze.on_parts(loss), LISTED, "train head")
    with pytest.raises(SpecError, match="these are its halves"):
        problems(loss, unifreeze.partition(LISTED, "train head"), "train head")
    with pytest.raises(SpecError, match="'slow' has no optimizer"):
        problems(loss, LISTED, "train head as slow", transforms=optax.sgd(1))
    with pytest.raises(TypeError, match="must return a pair"):
        problems(loss, LISTED, "train head", has_aux=True)


@pytest.mark.torch
def test_a_torch_module_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(SpecError, match="for JAX models only"):
        unifreeze.diagnose(lambda module: 0.0, torch.nn.Linear(2, 2), "train **")
