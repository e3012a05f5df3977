"""Weights between frameworks, checked against the zoo's own copies and by outputs."""

import itertools

import jax
import numpy as np
import pytest
import zoo

import unifreeze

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
