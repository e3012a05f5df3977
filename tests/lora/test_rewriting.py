"""However a model uses an adapted or 8-bit array, the result is that of the merged array."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from lora.by_hand import KEY, assert_close, assert_like_merging, halves, noise, program, rounded

import unifreeze
from unifreeze.autodiff import widened_product

X = noise((5, 12), seed=2)
IDS = np.array([3, 0, 19, 3, -1])
IMAGE = noise((2, 6, 5, 4), seed=3)
NHWC = ("NHWC", "HWIO", "NHWC")


def conv(w, **settings):
    return lax.conv_general_dilated(IMAGE, w, (2, 1), "SAME", dimension_numbers=NHWC, **settings)


def scanned(w, **settings):
    return lax.scan(lambda x, layer: (jnp.tanh(x @ layer), x), X, w, **settings)


def by_index(w):
    return lax.fori_loop(0, len(w), lambda i, x: jnp.tanh(x @ w[i]), X)


def listed(w, layers=lambda w: [w[i] for i in range(len(w))]):
    x = X
    for layer in layers(w):
        x = jnp.tanh(x @ layer)
    return x


def in_pairs(w):
    def pair(x, layers):
        return lax.scan(lambda x, layer: (jnp.tanh(x @ layer), None), x, layers)[0], None

    return lax.scan(pair, X, w.reshape(-1, 2, 12, 12))[0]


def experts_of_layers(w):
    def layer(x, experts):
        return jnp.tanh(jnp.einsum("ti,eio->teo", x, experts)).mean(1), None

    return lax.scan(layer, X, w)[0]


MATRIX, TABLE = ("dense.kernel", (12, 16)), ("embed.embedding", (20, 12))
STACK, EXPERTS = ("layers.kernel", (8, 12, 12)), ("experts.kernel", (3, 12, 16))
CONV = ("conv.kernel", (3, 3, 4, 16))
USES = {
    "product": (*MATRIX, lambda w: X @ w),
    "on the left": (*MATRIX, lambda w: w.T @ X.T),
    "for each example": (*MATRIX, lambda w: jax.vmap(lambda x: x @ w)(X)),
    "there and back": (*MATRIX, lambda w: jnp.tanh(X @ w) @ w.T),
    "split": (*MATRIX, lambda w: [X @ part for part in jnp.split(w, [4], 1)]),
    "strided": (*MATRIX, lambda w: X[:, :6] @ lax.slice(w, (0, 1), (12, 16), (2, 3))),
    "as heads": (*MATRIX, lambda w: jnp.einsum("ti,ihd->htd", X, w.reshape(12, 2, 8))),
    "in calls": (*MATRIX, jax.jit(jax.checkpoint(lambda w: jnp.tanh(X @ w)))),
    "in a branch": (*MATRIX, lambda w: lax.cond(X[0, 0] > 0, lambda: X @ w, lambda: X**2 @ w)),
    "stopped once": (*MATRIX, lambda w: (X @ w) * (X @ lax.stop_gradient(w))),
    "query": ("query.kernel", (12, 4, 3), lambda w: jnp.einsum("ti,ihd->thd", X, w)),
    "out": ("out.kernel", (4, 3, 12), lambda w: jnp.einsum("thd,hdo->to", X.reshape(5, 4, 3), w)),
    "heads first": ("q_einsum.w", (4, 12, 3), lambda w: jnp.einsum("ti,hid->thd", X, w)),
    "lookup": (*TABLE, lambda w: w[IDS]),
    "one row": (*TABLE, lambda w: w[jnp.asarray(IDS)[2]]),
    "filled": (*TABLE, lambda w: jnp.take(w, IDS + 9, 0, mode="fill", fill_value=2)),
    "tied": (*TABLE, lambda w: jnp.tanh(jnp.take(w, IDS, 0)) @ w.T),
    "in chunks": (*TABLE, lambda w: lax.map(lambda rows: X @ rows.T, w.reshape(2, 10, 12))),
    "scan": (*STACK, scanned),
    "reversed scan": (*STACK, lambda w: scanned(w.mT, reverse=True, unroll=2)),
    "nested scans": (*STACK, in_pairs),
    "by index": (*STACK, by_index),
    "Python loop": (*STACK, listed),
    "unstacked": (*STACK, lambda w: listed(w, jnp.unstack)),
    "all experts": (*EXPERTS, lambda w: jnp.einsum("ti,eio->teo", X, w)),
    "summed experts": (*EXPERTS, lambda w: jnp.einsum("tei,eio->to", jnp.stack([X] * 3, 1), w)),
    "gathered experts": (*EXPERTS, lambda w: jnp.einsum("ti,tio->to", X, w[IDS % 3])),
    "ragged": (*EXPERTS, lambda w: lax.ragged_dot(X, w, np.array([2, 1, 2], np.int32))),
    "layers of experts": ("layers.experts.kernel", (4, 3, 12, 12), experts_of_layers),
    "convolution": (*CONV, conv),
    "dilated": (*CONV, lambda w: conv(w, rhs_dilation=(2, 1))),
    "transposed": (
        *CONV,
        lambda w: lax.conv_transpose(jnp.tile(IMAGE, 4), w, (2, 2), "SAME", transpose_kernel=True),
    ),
}
MERGED = {
    "tanh": (*MATRIX, lambda w: X @ jnp.tanh(w)),
    "dot_general": (*MATRIX, lambda w: w @ w.T),
    "reshape": (*MATRIX, lambda w: X[:, :8] @ w.reshape(8, 24)),
    "conv_general_dilated": (
        "conv.kernel",
        (3, 3, 2, 16),
        lambda w: conv(w, feature_group_count=2),
    ),
}


def model_of(path, shape, use):
    *layers, name = path.split(".")
    params = {name: noise(shape)}
    for layer in reversed(layers):
        params = {layer: params}

    def loss(params):
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(use(*jax.tree.leaves(params))))

    return params, loss


def sums_and_products(loss, trainable, frozen):
    """Their shapes, in the gradient of the loss."""
    eqns = program(jax.grad(unifreeze.on_parts(loss)), trainable, frozen)
    sums = (eqn.outvars[0].aval for eqn in eqns if eqn.primitive.name in ("add", "dot_general"))
    return [aval.shape for aval in sums]


@pytest.mark.parametrize("name", USES)
def test_a_use_with_a_rule_is_not_merged(name):
    params, loss = model_of(*USES[name])
    spec = "train ** lora 2 alpha 3"
    assert_like_merging(loss, *halves(params, spec, bits=8))
    assert unifreeze.dense_arrays(loss, params, spec) == {}
    assert USES[name][1] not in sums_and_products(loss, *halves(params, spec))


@pytest.mark.parametrize("reason", MERGED)
def test_any_other_use_merges_and_is_named(reason):
    params, loss = model_of(*MERGED[reason])
    assert_like_merging(loss, *halves(params, "train ** lora 2", bits=8))
    [path] = unifreeze.paths(params)
    assert unifreeze.dense_arrays(loss, params, "train ** lora 2") == {path: reason}
    [problem] = unifreeze.diagnose(loss, params, "train ** lora 2").problems
    assert f"'{path}' is merged because of {reason}" in problem


@pytest.mark.halved
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("scan", "train layers[-3:] lora 2"),
        ("scan", "train layers[:3] lora 1; train layers[3:6] lora 3; train layers[7]"),
        ("scan", "train layers[1::2] lora 2"),
        ("scan", "train layers[[0, 2, 5, 7]] lora 2"),
        ("reversed scan", "train layers[2:5] lora 2; train layers[-1]"),
        ("nested scans", "train layers[3:] lora 2"),
        ("Python loop", "train layers[3:] lora 2; train layers[5]"),
        ("unstacked", "train layers[[1, 6]] lora 2"),
        ("gathered experts", "train experts[[0, 2]] lora 2"),
        ("layers of experts", "train layers[2:] lora 2; train layers[:].experts[0] lora 2"),
    ],
)
def test_some_layers_with_several_ranks_beside_layers_that_train_whole(name, spec, bits):
    params, loss = model_of(*USES[name])
    assert_like_merging(loss, *halves(params, spec, bits=bits))
    assert unifreeze.dense_arrays(loss, params, spec) == {}


def test_layers_below_the_adapters_get_no_backward_pass():
    params, loss = model_of(*STACK, lambda w: scanned(w)[0])
    step = jax.grad(unifreeze.on_parts(loss))
    eqns = program(step, *halves(params, "train layers[-5:] lora 2"))
    assert sorted(x.params["length"] for x in eqns if x.primitive.name == "scan") == [3, 5, 5]


def test_new_rows_train_beside_a_tied_table_in_eight_bits():
    params, loss = model_of(*USES["tied"])
    trainable, frozen = halves(params, "train embed.weight[-4:]", bits=8)
    assert_like_merging(loss, trainable, frozen)
    table = unifreeze.combine(trainable, frozen)["embed"]["embedding"]
    assert_close(table[:-4], rounded(params["embed"]["embedding"], 1)[:-4])
    assert (table[-4:] == trainable["embed"]["embedding"]).all()


def test_a_loop_that_generates_keeps_the_parts():
    def generate(params):
        w = params["dense"]["kernel"]
        return lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] @ w @ w.T), (0, X))[1]

    parts = halves({"dense": {"kernel": noise((12, 16))}}, "train ** lora 2", bits=8)
    assert_close(jax.jit(unifreeze.on_parts(generate))(*parts), generate(unifreeze.combine(*parts)))
    made = [x.aval for eqn in program(unifreeze.on_parts(generate), *parts) for x in eqn.outvars]
    assert not [x for x in made if x.shape == (12, 16) and x.dtype == np.float32]


def test_other_transformations_work():
    params, loss = model_of(*USES["there and back"])
    trainable, frozen = halves(params, "train ** lora 2", bits=8)
    several = jax.tree.map(lambda x: jnp.stack([x, -2 * x]), (trainable, frozen))

    def results(fn, trainable, frozen):
        def own(half):
            return fn(half, frozen)

        return (
            jax.jvp(own, (trainable,), (trainable,)),
            jax.jvp(jax.grad(own), (trainable,), (trainable,)),
            jax.vmap(jax.grad(own))(several[0]),
            jax.vmap(jax.grad(fn))(*several),
        )

    run = jax.jit(results, static_argnums=0)
    expected = run(lambda *parts: loss(unifreeze.combine(*parts)), trainable, frozen)
    assert_close(run(unifreeze.on_parts(loss), trainable, frozen), expected, 1e-4)
    assert_close(jax.grad(unifreeze.on_parts(loss))(trainable, frozen), expected[1][0], 1e-4)


@pytest.mark.parametrize("bits", [None, 8])
def test_a_small_update_is_not_lost_in_a_bfloat16_matrix(bits):
    params = {"dense": {"kernel": jnp.array([[1, 1], [-1, -1]], jnp.bfloat16)}}
    trainable, frozen = unifreeze.partition(
        params, "train ** lora 1", key=KEY, master=jnp.float32, bits=bits
    )
    assert {x.dtype for x in jax.tree.leaves(trainable)} == {np.dtype("float32")}
    trainable["dense"]["kernel"] = {"lora_a": jnp.ones((2, 1)), "lora_b": jnp.full((1, 2), 2**-12)}
    apply = unifreeze.on_parts(lambda p: jnp.ones(2, jnp.bfloat16) @ p["dense"]["kernel"])
    found = jax.jit(apply)(trainable, frozen)
    assert (found.dtype, found.tolist()) == (jnp.bfloat16, [2**-11] * 2)


def test_a_model_that_casts_its_weights():
    params, loss = model_of(*MATRIX, lambda w: X.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))
    assert_like_merging(loss, *halves(params, "train ** lora 2", bits=8), tolerance=0.05)
    assert unifreeze.dense_arrays(loss, params, "train ** lora 2") == {}


@pytest.mark.parametrize("name", ["there and back", "tied", "scan", "convolution", "ragged"])
def test_the_backward_pass_keeps_no_widened_matrix(name):
    path, shape, use = USES[name]
    params, _ = model_of(path, shape, use)
    trainable, frozen = halves(params, "train ** lora 2", bits=8)
    apply = unifreeze.on_parts(lambda p: jax.tree.leaves(use(*jax.tree.leaves(p)))[0])
    kept = jax.eval_shape(lambda t, f: jax.vjp(lambda t: apply(t, f), t)[1], trainable, frozen)
    floats = [x.size for x in jax.tree.leaves(kept) if x.dtype == np.float32]
    assert floats
    assert np.prod(shape) not in floats


@pytest.mark.parametrize("chunk", [20, 50])
def test_a_large_matrix_is_widened_in_chunks(monkeypatch, chunk):
    monkeypatch.setattr(widened_product, "_CHUNK", chunk)
    params, loss = model_of("embed.embedding", (20 + chunk // 20, 12), USES["tied"][2])
    assert_like_merging(loss, *halves(params, "train ** lora 2", bits=8))


def test_axes_that_were_misread_get_a_warning_whose_fix_works():
    params, loss = model_of(
        "query.kernel", (12, 4, 3), lambda w: jnp.einsum("ih,ihd->d", X[:4].T, w)
    )
    with pytest.warns(unifreeze.SpecWarning, match=r"lora 8 inputs \[0, 1\]"):
        assert_like_merging(loss, *halves(params, "train ** lora 2"))
    assert_like_merging(loss, *halves(params, "train ** lora 2 inputs [0, 1]"))


@pytest.mark.parametrize(
    ("path", "shape", "use", "fix"),
    [
        (
            "mix.kernel",
            (4, 3, 16),
            lambda w: jnp.einsum("thd,hdo->to", X.reshape(5, 4, 3), w),
            "train ** lora 2 inputs [0, 1]",
        ),
        (
            "mix.kernel",
            (3, 4, 16),
            lambda w: lax.conv_general_dilated(
                IMAGE[0], w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
            ),
            "train ** lora 2 inputs [0, 1]",
        ),
        (
            "mix.kernel",
            (12, 3, 4),
            lambda w: jnp.einsum("eti,eio->eto", jnp.ones((12, 2, 3)), w),
            "stacked mix axis 0; train ** lora 2",
        ),
    ],
)
def test_a_guess_at_heads_or_layers_is_held_against_the_loss(path, shape, use, fix):
    params, loss = model_of(path, shape, use)
    with pytest.warns(unifreeze.SpecWarning, match="multiplies by it in another way"):
        jax.eval_shape(unifreeze.on_parts(loss), *halves(params, "train ** lora 2"))
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(unifreeze.on_parts(loss), *halves(params, fix))


def test_a_few_rows_of_a_table_are_no_merge():
    params, loss = model_of("wpe.embedding", (100, 12), lambda w: X + w[:5])
    assert unifreeze.dense_arrays(loss, params, "train ** lora 2") == {}


@pytest.mark.parametrize("spec", ["train layers[2:] lora 2", "train layers[2:]"])
@pytest.mark.parametrize("loop", ["twice", "carried", "while"])
def test_a_stack_that_a_loop_hands_back_stays_in_its_parts(loop, spec):
    """NNX's `scan`, `remat` and loops return every parameter that they were given."""

    def handing_back(x, w):
        return lax.scan(jax.checkpoint(lambda x, layer: (jnp.tanh(x @ layer), layer)), x, w)

    def use(w):
        if loop == "twice":
            return handing_back(*handing_back(X, w))[0]
        turns = 2 if loop == "carried" else jnp.sum(X[0, :2] < 9)
        return lax.fori_loop(0, turns, lambda _, both: handing_back(*both), (X, w))[0]

    params, loss = model_of(*STACK, use)
    parts = halves(params, spec, bits=8)
    assert_close(jax.jit(unifreeze.on_parts(loss))(*parts), loss(unifreeze.combine(*parts)))
    if loop != "while":
        assert_like_merging(loss, *parts)
    if loop != "while" or "lora" in spec:
        assert unifreeze.dense_arrays(loss, params, spec) == {}


@pytest.mark.parametrize("bits", [None, 8])
def test_the_product_that_accelerators_get_is_the_same(bits):
    params, loss = model_of(*USES["scan"])
    parts = halves(params, "train layers[-2:] lora 2", bits=bits)
    step = jax.grad(unifreeze.on_parts(loss))
    assert jax.jit(step).trace(*parts).lower(lowering_platforms=("cuda",)).as_text()
    eqns = [eqn for eqn in program(step, *parts) if eqn.primitive.name == "widened_product"]
    assert eqns
    for eqn in eqns:
        arrays = noise([x.aval for x in eqn.invars], size=3)
        arrays = [x if x.ndim else abs(x) for x in arrays]
        found = widened_product._behind_barrier(*arrays, **eqn.params)
        assert_close(found, widened_product._at_once(*arrays, **eqn.params))
