"""`check_backend` passes the built-in backends, and finds a fault planted in each hook."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import pytest
import zoo

import unifreeze
from unifreeze import Contents, Entry, EntryInfo, Statistic
from unifreeze.testing import check_backend

X = jnp.arange(8.0).reshape(4, 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    array: object
    names: tuple = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Net:
    """A linear layer and a norm, whose statistic a call changes in place."""

    weight: Box
    bias: object
    gain: object
    centre: object
    is_held: bool = dataclasses.field(default=False, metadata={"static": True})

    def __call__(self):
        y = X @ self.weight.array + self.bias
        if self.is_held:
            return (y - self.centre) * self.gain, self
        self.centre = y.mean(0)
        return (y - y.mean(0)) * self.gain, self


class Nets(unifreeze.Backend):
    name = "nets"
    running_statistics = (Statistic(("centre",), "mean"),)
    info = (("dense", "weight"), EntryInfo(("in", "out")))
    ties = ()

    def types(self):
        return (Net, Box)

    def read(self, node):
        if isinstance(node, Box):
            info = {(): EntryInfo(axis_names=node.names)}
            return Contents([Entry((), node.array)], lambda x: Box(x[0], node.names), info=info)
        entries = [
            Entry(("dense", "weight"), node.weight, "linear"),
            Entry(("dense", "bias"), node.bias, "linear"),
            Entry(("norm", "gain"), node.gain, "norm"),
            Entry(("norm", "centre"), node.centre, state=True),
        ]
        held = node.is_held
        return Contents(entries, lambda x: Net(*x, held), dict(self.ties), info=dict([self.info]))

    def with_axis_names(self, node, names):
        return Box(node.array, names)

    def mark_norms(self, node, keys, layers):
        if isinstance(node, Net):
            return dataclasses.replace(node, is_held=layers.held((*keys, "norm")))

    def unmark_norms(self, node):
        if isinstance(node, Net):
            return dataclasses.replace(node, is_held=False)

    def changes_in_place(self, node):
        return isinstance(node, Net)

    def copy_objects(self, nodes):
        return [copy.copy(node) for node in nodes]

    def read_state(self, nodes):
        return {(i, "centre"): node.centre for i, node in enumerate(nodes)}

    def write_state(self, nodes, changes):
        for (i, name), value in changes.items():
            setattr(nodes[i], name, value)


def check(**faults):
    unifreeze.register_backend(type("Planted", (Nets,), faults)())
    net = Net(Box(jnp.ones((2, 3)), ("a", "b")), jnp.ones(3), jnp.ones(3), jnp.zeros(3))
    parameters = ["dense.weight", "dense.bias", "norm.gain"]
    check_backend(net, parameters=parameters, backend="nets", forward=lambda net: net())


def test_a_sound_backend_passes(own_registry):
    check()


@pytest.mark.parametrize(
    ("hook", "fault", "message"),
    [
        ("info", (("dense", "kernel"), EntryInfo(("in", "out"))), "no such entry"),
        ("info", (("dense", "weight"), EntryInfo(("out", "in"))), "a bias of 3"),
        ("info", (("dense", "weight"), EntryInfo(("window", "in", "out"))), "does not fit"),
        ("info", (("dense", "weight"), EntryInfo(("input", "out"))), "does not fit"),
        ("info", (("dense", "weight"), EntryInfo(trains=False)), "parameters are not those"),
        ("info", (("dense", "weight"), EntryInfo(transient=True)), "transfer gives a wrong"),
        ("ties", [(("head",), ("embed",))], "no such entry"),
        ("with_axis_names", lambda self, node, names: node, "with_axis_names"),
        ("running_statistics", (), "among the running_statistics"),
        ("mark_norms", lambda self, node, keys, layers: None, "'freeze \\*\\*' moves"),
        ("mark_norms", lambda self, node, *_: dataclasses.replace(node, is_held=True), "'train"),
        ("unmark_norms", lambda self, node: None, "leaves a mark"),
        ("changes_in_place", lambda self, node: False, "forward changes the model"),
        ("copy_objects", lambda self, nodes: nodes, "forward changes the model"),
        ("read_state", lambda self, nodes: {}, "grad loses changes"),
        ("write_state", lambda self, nodes, changes: None, "grad loses changes"),
    ],
)
@pytest.mark.filterwarnings("ignore::unifreeze.SpecWarning")
def test_a_planted_fault_is_found(hook, fault, message, own_registry):
    with pytest.raises(AssertionError, match=message):
        check(**{hook: fault})


@pytest.mark.halved
@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_the_built_in_backends_pass_with_their_norms(framework):
    model = zoo.build("convnet", framework)
    parameters = [name for name in zoo.weights("convnet") if "running" not in name]
    if framework in ("haiku", "linen"):
        parameters = [name.replace("blocks.", "blocks_") for name in parameters]
    if framework == "haiku":
        parameters = [f"net.{name}" for name in parameters]

    def forward(params):
        return model.forward(params, model.batch[0], True)

    check_backend(model.params, parameters=parameters, backend=framework, forward=forward)
