import collections
import dataclasses
import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from flax.core import freeze

import unifreeze
from unifreeze import SpecError
from unifreeze.testing import check_backend

W = jnp.arange(6.0).reshape(2, 3)
KEY = jax.random.key(0)


def linear(kernel="kernel", bias="bias", box=lambda x: x):
    return {kernel: box(W + 0), bias: box(W[0])}


class Layers(nnx.Module):
    def __init__(self):
        self.layers = nnx.List([nnx.Linear(2, 3, rngs=nnx.Rngs(0))])
        self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        self.table = jnp.ones(2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    layers: list


def partitioned(x):
    return nn.Partitioned(x, ("a", "b")[: x.ndim])


MODELS = {
    "haiku": ({"layers/~/0": linear("w", "b")}, "haiku"),
    "linen": ({"params": {"layers": {"0": linear()}}, "cache": {"k": W}}, "linen"),
    "frozen": (freeze({"params": {"layers": {"0": linear()}}}), "linen"),
    "boxed": ({"params": {"layers": {"0": linear(box=partitioned)}}}, "linen"),
    "flattened": ({("layers", "0", k): v for k, v in linear().items()}, "linen"),
    "nnx": (Layers(), "nnx"),
    "state": (nnx.state(Layers(), nnx.Variable), "nnx"),
    "equinox": (eqx.nn.Sequential([eqx.nn.Linear(2, 3, key=KEY), eqx.nn.Dropout()]), "equinox"),
    "torch": ({"layers.0.weight": W, "layers.0.bias": W[0], "bn.running_var": W[1]}, "torch"),
    "dataclass": (Record([collections.OrderedDict(linear())]), None),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_container_conforms(name):
    model, backend = MODELS[name]
    check_backend(model, parameters=["layers.0.weight", "layers.0.bias"], backend=backend)


def test_a_mixture_conforms():
    names = ["haiku", "linen", "boxed", "nnx", "equinox", "torch"]
    parameters = [f"{name}.layers.0.{leaf}" for name in names for leaf in ("weight", "bias")]
    check_backend({name: MODELS[name][0] for name in names}, parameters=parameters)


@pytest.mark.parametrize(("model", "framework", "stacked"), zoo.CASES)
def test_kinds_and_roles_agree_with_the_reference_names(model, framework, stacked):
    params, weights = zoo.build(model, framework, stacked=stacked).params, zoo.weights(model)
    sizes = {name: array.size for name, array in weights.items() if "running" not in name}
    kinds = {
        "@bias": lambda name: name.endswith("bias"),
        "@norm": lambda name: "norm" in name,
        "@embedding": lambda name: "embed" in name,
        "@conv": lambda name: weights[name.rsplit(".", 1)[0] + ".weight"].ndim == 4,
        "@head": lambda name: name.startswith("head"),
        "@blocks[-1]": lambda name: name.startswith("blocks.3"),
        "**": lambda name: True,
    }
    for role, belongs in kinds.items():
        expected = sum(size for name, size in sizes.items() if belongs(name))
        assert unifreeze.summary(params, f"train {role}?").trainable == expected, role


def test_only_a_boxes_value_vanishes_and_common_names_never_collide():
    params = {"value": linear(box=partitioned), "q": {"kernel": W, "scale": W[0]}, "lora": {}}
    params["lora"] = {"a": W, "b": W.T}
    assert unifreeze.paths({"params": {"params": params}}) == [
        f"params.{path}"
        for path in ["lora.a", "lora.b", "q.kernel", "q.scale", "value.bias", "value.weight"]
    ]


def test_a_layers_type_beats_its_name():
    model = {"norm": eqx.nn.Linear(2, 2, use_bias=False, key=KEY), "x": eqx.nn.RMSNorm(2)}
    assert unifreeze.paths(unifreeze.partition(model, "train @norm")[0]) == ["x.bias", "x.weight"]


def test_statistics_in_a_pure_nnx_state_are_still_state():
    pure = nnx.to_pure_dict(nnx.state(nnx.BatchNorm(3, rngs=nnx.Rngs(0))))
    assert unifreeze.summary(pure, "").trainable == 6


class Tied(nnx.Module):
    def __init__(self, whole_layer):
        self.embed = nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(0))
        self.head = self.embed if whole_layer else nnx.clone(self.embed)
        self.head.kernel = self.embed.kernel
        self.other = nnx.Param(jnp.ones(1))


def shared():
    layers = {"embed": eqx.nn.Embedding(2, 2, key=KEY), "other": jnp.ones(1)}
    layers["head"] = eqx.nn.Linear(2, 2, use_bias=False, key=KEY)
    return eqx.nn.Shared(layers, lambda m: m["head"].weight, lambda m: m["embed"].weight)


@pytest.mark.parametrize("make", [lambda: Tied(False), lambda: Tied(True), shared])
def test_tied_parameters_are_one(make):
    for spec in ("train head", "train embed", "train embed, head", "freeze other"):
        assert unifreeze.summary(make(), spec).trainable == 4
    assert unifreeze.summary(make(), "freeze head").trainable == 1
    for spec in (
        "train head; freeze embed",
        "freeze ** except head",
        "train embed; train head as h",
    ):
        with pytest.raises(SpecError, match=r"embed\.weight' and '.*head\.weight' are tied"):
            unifreeze.plan(make(), spec)
    with pytest.raises(SpecError, match="@head is tied"):
        unifreeze.plan(make(), "train @head")


def test_a_tied_parameter_gets_the_sum_of_its_gradients_and_stays_tied():
    model = Tied(False)
    check_backend(model, parameters=["embed.weight", "other"])
    grads = unifreeze.grad(lambda m: m.embed.kernel.sum() + 2 * m.head.kernel.sum(), "train head")
    tx = unifreeze.optimizer(model, "train head", optax.sgd(1.0))
    new = unifreeze.apply_updates(model, tx.update(grads(model), tx.init(model))[0])
    assert new.head.kernel is new.embed.kernel
    np.testing.assert_allclose(new.head.kernel[...], model.head.kernel[...] - 3)


def test_a_parameter_shared_by_separate_modules_is_a_warning():
    tied = Tied(False)
    with pytest.warns(UserWarning, match=r"'a\.kernel' and 'b\.kernel' are one parameter"):
        unifreeze.plan({"a": tied.embed, "b": tied.head}, "")
    assert unifreeze.summary(nnx.Dict(a=tied.embed, b=tied.head), "").trainable == 4


class Bag:
    """A container that JAX does not know."""

    def __init__(self, **items):
        self.items = items


class Bags(unifreeze.Backend):
    name = "bag"

    def types(self):
        return (Bag,)

    def read(self, node):
        items = node.items.items()
        entries = [unifreeze.Entry((k,), v, state=k.startswith("ema")) for k, v in items]
        return unifreeze.Contents(entries, self.rebuilder(list(node.items)))

    def rebuilder(self, names):
        return lambda values: Bag(**dict(zip(names, values, strict=True)))


class Backwards(Bags):
    def rebuilder(self, names):
        return super().rebuilder(names[::-1])


@pytest.mark.usefixtures("own_registry")
def test_a_registered_backend_is_used_and_a_faulty_one_fails_the_checks():
    model = Bag(z=Bag(gain=W[0], shift=W[1]), ema=W, a=MODELS["equinox"][0])
    parameters = ["z.gain", "z.shift", "a.layers.0.weight", "a.layers.0.bias"]
    with pytest.raises(AssertionError, match="the parameters are"):
        check_backend(model, parameters=parameters)
    unifreeze.register_backend(Bags())
    check_backend(model, parameters=parameters, backend="bag")
    unifreeze.register_backend(Backwards())
    with pytest.raises(AssertionError, match="rebuilding"):
        check_backend(model, parameters=parameters)


@pytest.mark.usefixtures("own_registry")
def test_a_backend_sleeps_until_its_module_is_imported(monkeypatch):
    unifreeze.register_backend(type("Lazy", (Bags,), {"module": "bags"})())
    assert unifreeze.paths(Bag(x=W)) == []
    monkeypatch.setitem(sys.modules, "bags", sys)
    assert unifreeze.paths(Bag(x=W)) == ["x"]


def test_bad_backends_are_refused():
    with pytest.raises(SpecError, match="an instance"):
        unifreeze.register_backend(Bags)
    with pytest.raises(SpecError, match="built-in"):
        unifreeze.register_backend(type("Clash", (Bags,), {"name": "haiku"})())
    with pytest.raises(SpecError, match="There are: equinox, haiku, linen"):
        unifreeze.paths({}, backend="flax")


def test_importing_and_planning_need_no_framework_and_no_device():
    script = """
import sys, numpy, unifreeze
unifreeze.summary({"head": {"kernel": numpy.ones((2, 2))}}, "train @head")
heavy = {"flax", "haiku", "equinox", "torch", "orbax", "safetensors", "tqdm", "ruamel.yaml"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    # With a platform that does not exist, touching any device raises.
    setup = "import os; os.environ['JAX_PLATFORMS'] = 'none'"
    subprocess.run([sys.executable, "-c", setup + script], check=True)


@pytest.mark.usefixtures("own_registry")
def test_a_backend_can_say_that_a_bare_name_is_number_zero():
    unifreeze.register_backend(type("Counting", (Bags,), {"bare_is_first": True})())
    model = Bag(dense=Bag(x=W), dense_1=Bag(x=W + 1))
    assert unifreeze.paths(model) == ["dense_0.x", "dense_1.x"]


def test_arrays_inside_an_object_that_is_no_pytree_get_a_warning():
    class Adapter:
        def __init__(self):
            self.weights = [jnp.ones(2)]

    with pytest.warns(UserWarning, match="'adapter' holds arrays, but its class Adapter"):
        unifreeze.plan({"adapter": Adapter(), "w": jnp.ones(2)}, "")


def test_another_librarys_variable_is_refused():
    class Variable:
        shape, dtype = (2,), "float32"

    with pytest.raises(SpecError, match="'w' is no JAX or NumPy array"):
        unifreeze.summary({"w": Variable()}, "")


@pytest.mark.parametrize(
    "statistics",
    [
        {"bn/~/mean_ema": {"average": np.ones(4), "hidden": np.ones(4), "counter": np.int32(0)}},
        {"BatchNorm_0": {"mean": np.ones(4), "var": np.ones(4)}},
    ],
)
def test_statistics_in_a_tuple_beside_the_parameters_are_state(statistics):
    params = {"latent": {"mean": np.ones(3), "var": np.ones(3)}}
    assert unifreeze.summary((params, statistics), "").trainable == 6
