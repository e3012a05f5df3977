"""What users stored with release 0.1 opens whole, and goes on as if it were made today."""

import pickle
import subprocess
import sys
from pathlib import Path

import chex
import jax
import optax
import orbax.checkpoint as ocp
import pytest
from flax.serialization import from_bytes
from released import cases
from safetensors import safe_open

import unifreeze
from unifreeze import Spec, SpecError

FIXTURES = Path(__file__).parent / "fixtures"


def load(name):
    return pickle.loads((FIXTURES / f"0.1-{name}.pickle").read_bytes())


def test_a_spec():
    spec = load("spec")
    assert type(spec) is Spec
    assert spec == Spec.parse(cases.SPEC_TEXT) == Spec.parse(str(spec))
    assert unifreeze.summary(cases.params(), spec.at(0)).trainable == 6 + 6 + 2 * 2


def test_a_dict_spec_still_has_no_order():
    spec = load("dict-spec")
    assert spec == Spec.parse(cases.SPEC_DICT)
    with pytest.raises(SpecError, match="no order"):
        unifreeze.plan(cases.params(), spec)


def test_the_halves_of_a_sliced_partition():
    old = load("trainable"), load("frozen")
    new = unifreeze.partition(cases.params(), cases.SLICED)
    for trainable, frozen in (old, (old[0], new[1]), (new[0], old[1])):
        chex.assert_trees_all_equal(jax.jit(unifreeze.combine)(trainable, frozen), cases.params())


@pytest.mark.parametrize("name", cases.STATES)
def test_optimizer_state_goes_on(name):
    spec = cases.STATES[name]
    resumed = cases.train(spec, range(2, 5), load(f"{name}-state"))
    chex.assert_trees_all_close(resumed, cases.train(spec, range(5)), rtol=1e-5)


def test_optimizer_state_in_orbax_goes_on():
    with ocp.StandardCheckpointer() as checkpointer:
        like = cases.train(cases.SLICED, [])
        saved = checkpointer.restore(FIXTURES / "0.1-sliced-state.orbax", like)
    resumed = cases.train(cases.SLICED, range(2, 5), saved)
    chex.assert_trees_all_close(resumed, cases.train(cases.SLICED, range(5)), rtol=1e-5)


@pytest.mark.skipif(jax.__version__ != "0.10.2", reason="it holds JAX's own types, of that version")
def test_the_output_of_a_trunk():
    _, rest = unifreeze.precompute(cases.loss, cases.params(), "train head")
    found = rest(cases.params(), load("trunk-output"))
    chex.assert_trees_all_close(found, cases.loss(cases.params(), cases.BATCH), rtol=1e-5)


def test_a_report():
    assert load("report") == unifreeze.transfer(cases.params(), cases.params(), reset="head")[1]


def test_a_pickle_opens_before_unifreeze_is_imported_and_hides_no_function():
    script = """
import pickle, sys
for file in sys.argv[1:]:
    pickle.load(open(file, "rb"))
import unifreeze
assert all(map(callable, (unifreeze.plan, unifreeze.port, unifreeze.grad)))
"""
    files = [FIXTURES / f"0.1-{name}.pickle" for name in ("spec", "frozen")]
    subprocess.run([sys.executable, "-c", script, *files], check=True)


@pytest.mark.parametrize("framework", cases.DECODERS)
def test_format_1_is_read_and_written_as_it_was(framework, tmp_path):
    file, model = FIXTURES / f"format1-{framework}-decoder.safetensors", cases.decoder(framework)
    base = model | {"head": jax.tree.map(lambda x: x * 0, model["head"])}
    chex.assert_trees_all_equal(unifreeze.restore(file, base), model)
    unifreeze.save(tmp_path / "new", model, cases.DECODER_SPEC)
    assert safe_open(tmp_path / "new", "numpy").metadata() == safe_open(file, "numpy").metadata()


def test_optimizer_state_without_the_parameters_that_were_taken_for_state():
    """It was saved after one step with gradients of 1, in which only `gp.scale` trained."""
    one, sgd = 1.0, optax.sgd(0.1, momentum=0.9)
    params = {"gp": {"mean": one, "var": one, "scale": one}, "running_cost": one}
    then = {"gp": {"mean": None, "var": None, "scale": one}, "running_cost": None}
    like = unifreeze.optimizer(then, "train **", sgd).init(then)
    old = from_bytes(like, (FIXTURES / "0.1-guessed-state.msgpack").read_bytes())
    tx = unifreeze.optimizer(params, "train **", sgd)
    old_spec = "train ** except gp.{mean,var}, running_cost"
    state, _ = unifreeze.carry_state(old, tx.init(params), params, old_spec, "train **")
    expected = {"gp": {"mean": -0.1, "var": -0.1, "scale": -0.19}, "running_cost": -0.1}
    chex.assert_trees_all_close(tx.update(params, state)[0], expected)
