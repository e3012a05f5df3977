"""Weights between frameworks, checked against the zoo's own copies and by outputs."""

import functools
import itertools

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import resnet
import zoo
from flax import nnx

import unifreeze
from unifreeze import SpecError

KEY = jax.random.key(0)
FORMS = {name: [case[1:] for case in zoo.CASES if case[0] == name] for name in zoo.MODELS}


def as_torch(name, seed=0):
    def stored(key, array):
        if array.ndim == 4:
            return array.transpose(3, 2, 0, 1)
        return array if key == "embed.weight" else array.T

    return {key: stored(key, array) for key, array in zoo.weights(name, seed).items()}


def assert_holds(model, tree, weights):
    found = model.to_reference(tree)
    assert found.keys() == weights.keys()
    for key, array in weights.items():
        np.testing.assert_array_equal(found[key], array, err_msg=key)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_every_form_of_a_model_fills_every_other(name):
    sources = {form: zoo.build(name, *form).params for form in FORMS[name]}
    sources["torch"] = as_torch(name)
    targets = [zoo.build(name, *form, seed=1) for form in FORMS[name]]
    for source, target in itertools.product(sources.values(), targets):
        result, report = unifreeze.transfer(source, target.params)
        assert_holds(target, result, zoo.weights(name))
        assert jax.tree.structure(result) == jax.tree.structure(target.params)
        assert report.unused == report.reset == report.grown == ()


@pytest.mark.parametrize("case", zoo.CASES)
def test_every_form_fills_a_torch_dict(case):
    result, _ = unifreeze.transfer(zoo.build(*case).params, as_torch(case[0], seed=1))
    for key, array in as_torch(case[0]).items():
        assert isinstance(result[key], np.ndarray)
        np.testing.assert_array_equal(result[key], array)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def noisy(make):
    """What `make` returns, with values that need no initialiser to be compiled."""
    seeds = itertools.count(2)
    return jax.tree.map(lambda x: noise(*x.shape, seed=next(seeds)), jax.eval_shape(make))


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_haiku_statistics_cross_as_inference_reads_them_and_go_on_training():
    net = hk.transform_with_state(
        lambda x, train: hk.BatchNorm(True, True, 0.9, name="bn")(x, train)
    )
    x = 3 + 2 * noise(16, 4)
    params, fresh = net.init(KEY, x, True)
    state = net.apply(params, fresh, None, x, True)[1]
    flax_norm = nn.BatchNorm(True, momentum=0.9)
    variables, _ = unifreeze.transfer({"params": params, "state": state}, flax_norm.init(KEY, x))
    close(flax_norm.apply(variables, x), net.apply(params, state, None, x, False)[0])

    back, _ = unifreeze.transfer(variables, {"params": params, "state": fresh})
    stepped = net.apply(params, back["state"], None, x + 10, True)[1]
    close(stepped["bn/~/mean_ema"]["average"][0], x.mean(0) + 1)

    same, _ = unifreeze.transfer({"params": params, "state": state}, back)
    jax.tree.map(np.testing.assert_array_equal, same["state"], state)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox_statistics_cross_as_inference_reads_them_and_go_on_training(mode):
    def make():
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", momentum=0.9, mode=mode)

    def run(norm, state, x, inference):
        call = functools.partial(norm, inference=inference)
        return jax.vmap(call, (0, None), (0, None), axis_name="batch")(x, state)

    x = 3 + 2 * noise(16, 4)
    norm, state = make()
    state = run(norm, state, x, False)[1]
    flax_norm, _ = unifreeze.transfer((norm, state), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))
    close(flax_norm(x, use_running_average=True), run(norm, state, x, True)[0])

    (norm, state), _ = unifreeze.transfer(flax_norm, make())
    stepped = run(norm, state, x + 10, False)[1]
    index = norm.batch_state_index if mode == "batch" else norm.ema_state_index
    close(stepped.get(index)[0], flax_norm.mean[...] * 0.9 + (x + 10).mean(0) * 0.1)
    after, _ = unifreeze.transfer((norm, stepped), flax_norm)
    close(after(x, use_running_average=True), run(norm, stepped, x, True)[0])


def transposed_convolutions(inputs, outputs):
    """Each way to hold one, with stride 2 and no padding: (tree, function, what must be said)."""
    x = np.zeros((1, 4, 4, inputs), np.float32)

    def torch(tree, x):
        # PyTorch's definition: each input pixel adds a scaled copy of the kernel to the output.
        y = np.zeros((1, 9, 9, outputs), np.float32) + tree["layer.bias"]
        for i, j in np.ndindex(4, 4):
            patch = np.einsum("i,iohw->hwo", x[0, i, j], tree["layer.weight"])
            y[0, 2 * i : 2 * i + 3, 2 * j : 2 * j + 3] += patch
        return y

    weights = {"layer.weight": noise(inputs, outputs, 3, 3), "layer.bias": noise(outputs)}
    found = {"torch": (weights, torch, None)}
    net = hk.transform(
        lambda x: hk.Conv2DTranspose(outputs, 3, 2, padding="VALID", name="layer")(x)
    )
    found["haiku"] = (
        noisy(lambda: net.init(KEY, x)),
        jax.jit(lambda p, x: net.apply(p, None, x)),
        "conv_transpose",
    )
    found["equinox"] = (
        {"layer": noisy(lambda: eqx.nn.ConvTranspose2d(inputs, outputs, 3, 2, key=KEY))},
        jax.jit(lambda p, x: p["layer"](x[0].transpose(2, 0, 1)).transpose(1, 2, 0)[None]),
        None,
    )
    for flip, layout in ((False, "conv_transpose"), (True, "conv_transpose_kernel")):
        options = {"strides": (2, 2), "padding": "VALID", "transpose_kernel": flip}
        make = functools.partial(nnx.ConvTranspose, inputs, outputs, (3, 3), **options)
        module = noisy(lambda make=make: make(rngs=nnx.Rngs(0)))
        found[f"nnx {flip}"] = ({"layer": module}, jax.jit(lambda p, x: p["layer"](x)), None)
        layer = nn.ConvTranspose(outputs, (3, 3), **options)
        found[f"linen {flip}"] = (
            {"layer": noisy(functools.partial(layer.init, KEY, x))["params"]},
            jax.jit(lambda p, x, layer=layer: layer.apply({"params": p["layer"]}, x)),
            layout,
        )
    return found


@pytest.mark.parametrize("outputs", [2, 3])
def test_transposed_convolutions_give_the_same_outputs(outputs):
    found, x = transposed_convolutions(2, outputs), noise(1, 4, 4, 2)
    for (a, first), (b, second) in itertools.permutations(found.items(), 2):
        if a.startswith("linen") and b.startswith("linen"):
            continue  # One word cannot describe both.
        said = [layout for name, (*_, layout) in ((a, first), (b, second)) if "linen" in name]
        typed = any(name.startswith(("nnx", "equinox")) for name in (a, b))
        layouts = {"layer": said[0]} if said else None if typed else {"layer": "conv_transpose"}
        tree, _ = unifreeze.transfer(first[0], second[0], layouts=layouts)
        close(second[1](tree, x), first[1](first[0], x))


@pytest.mark.parametrize(
    ("source", "target", "problem"),
    [
        ({"deconv.weight": noise(2, 2, 3, 3)}, "deconv", "transpose_kernel=True"),
        ({"up1.weight": noise(2, 2, 3, 3)}, "up1", "by its name it may be a transposed"),
    ],
)
def test_a_square_transposed_convolution_in_doubt_is_refused(source, target, problem):
    with pytest.raises(SpecError, match=problem):
        unifreeze.transfer(source, {target: {"kernel": noise(3, 3, 2, 2)}})


def test_equinox_arrays_in_plain_dicts_are_not_taken_for_pytorch():
    def layer(**options):
        return {"layer": noisy(lambda: eqx.nn.ConvTranspose2d(2, 2, 3, key=KEY, **options))}

    saved = {"layer": {"weight": noise(2, 2, 3, 3, seed=1), "bias": noise(2, 1, 1)}}
    result, _ = unifreeze.transfer(saved, layer())
    np.testing.assert_array_equal(result["layer"].weight, saved["layer"]["weight"])
    del saved["layer"]["bias"]
    with pytest.raises(SpecError, match="same names"):
        unifreeze.transfer(saved, layer(use_bias=False))
    result, _ = unifreeze.transfer(saved, layer(use_bias=False), source_backend="equinox")
    np.testing.assert_array_equal(result["layer"].weight, saved["layer"]["weight"])


def test_attention_kernels_with_an_axis_for_heads():
    biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
    source, x = eqx.nn.MultiheadAttention(2, 8, **biases, key=KEY), noise(5, 8)
    module = nn.MultiHeadDotProductAttention(2)
    names = {"*_proj": "*", "output_proj": "out"}
    variables, _ = unifreeze.transfer(source, jax.eval_shape(module.init, KEY, x), rename=names)
    close(jax.jit(module.apply)(variables, x), jax.jit(lambda x: source(x, x, x))(x))
    names = {"*": "*_proj", "out": "output_proj"}
    back, _ = unifreeze.transfer(variables, eqx.filter_eval_shape(lambda: source), rename=names)
    assert eqx.tree_equal(back, source)
    with pytest.raises(SpecError, match=r"\(8, 2, 4\).*\(8, 4, 2\)"):
        unifreeze.transfer(variables, jax.eval_shape(module.clone(num_heads=4).init, KEY, x))


def test_square_embeddings_are_not_transposed_whatever_their_name():
    table = noise(4, 4)
    result, _ = unifreeze.transfer({"tok.weight": table}, {"tok": {"embedding": table * 0}})
    np.testing.assert_array_equal(result["tok"]["embedding"], table)
    result, _ = unifreeze.transfer({"emb.weight": table}, {"emb": {"kernel": table * 0}})
    np.testing.assert_array_equal(result["emb"]["kernel"], table.T)


@pytest.mark.parametrize("outputs", [4, 6])
def test_a_linear_layer_that_is_named_like_a_norm(outputs):
    source = {"norm_proj.weight": noise(outputs, 4)}
    target = {"norm_proj": {"kernel": noise(4, outputs)}}
    layouts = None
    if outputs == 4:
        with pytest.raises(SpecError, match=r"Say 'transposed' if it is \(out, in\) in the source"):
            unifreeze.transfer(source, target)
        layouts = {"norm_proj": "transposed"}
    result, _ = unifreeze.transfer(source, target, layouts=layouts)
    np.testing.assert_array_equal(result["norm_proj"]["kernel"], source["norm_proj.weight"].T)


def test_gpt2s_square_matrices_are_never_guessed():
    source = {"qkv.weight": noise(4, 12), "qkv.bias": noise(12), "proj.weight": noise(4, 4)}
    target = {"qkv": {"kernel": noise(4, 12), "bias": noise(12)}, "proj": {"kernel": np.eye(4)}}
    with pytest.raises(SpecError, match=r"(?s)GPT-2.*proj\.weight"):
        unifreeze.transfer(source, target, layouts={"qkv": "same"})
    result, _ = unifreeze.transfer(source, target, layouts={"qkv, proj": "same"})
    np.testing.assert_array_equal(result["proj"]["kernel"], source["proj.weight"])

    source = {"c_proj.weight": noise(4, 4)}
    target = {"c_proj": eqx.nn.Linear(4, 4, use_bias=False, key=KEY)}
    with pytest.raises(SpecError, match="Say 'transposed' if it is"):
        unifreeze.transfer(source, target)
    result, _ = unifreeze.transfer(source, target, layouts={"c_proj": "transposed"})
    close(result["c_proj"](noise(4)), noise(4) @ source["c_proj.weight"])


def test_a_square_weight_with_a_foreign_name_is_never_guessed():
    target, saved = {"mix": nnx.Dict(weight=nnx.Param(jnp.eye(4)))}, {"mix.weight": noise(4, 4)}
    with pytest.raises(SpecError, match="not how flax names a weight"):
        unifreeze.transfer(saved, target)
    result, _ = unifreeze.transfer(saved, target, source_backend="nnx")
    np.testing.assert_array_equal(result["mix"].weight[...], saved["mix.weight"])


@pytest.mark.pretrained
def test_resnet18_gives_pytorchs_logits_in_every_framework():
    images, logits = noise(2, 64, 64, 3), []
    for framework in resnet.FRAMEWORKS:

        def shapes(framework=framework):
            params, apply = resnet.build(framework)
            return params, jax.tree_util.Partial(apply)

        target, apply = eqx.filter_eval_shape(shapes)
        params, report = unifreeze.transfer(resnet.download(), target)
        assert report.unused == ()
        logits.append(eqx.filter_jit(lambda f, *args: f(*args)[0])(apply, params, images))
        np.testing.assert_allclose(logits[-1], logits[0], atol=1e-4)
    # The first six that torch 2.13.0 gives for this input.
    expected = [-6.220901, -6.906569, -5.336257, -5.876715, -5.216591, -5.214761]
    np.testing.assert_allclose(logits[0][0, :6], expected, atol=1e-3)
