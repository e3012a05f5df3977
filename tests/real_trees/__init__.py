"""The parameter shapes of other people's models, as plain dicts with no layer types.

`shapes.json.gz` maps each name to the `source` package and class, the `framework`, and the keys,
shape and dtype of every array, taken from `jax.eval_shape` or a safetensors header.
"""

import gzip
import json
from pathlib import Path

import jax
import jax.numpy as jnp

MODELS = json.loads(gzip.decompress(Path(__file__).with_name("shapes.json.gz").read_bytes()))


def tree(name):
    root = {}
    for keys, shape, dtype in MODELS[name]["leaves"]:
        *parents, last = ["params" if keys[0] == "Param" else keys[0], *keys[1:]]
        node = root
        for key in parents:
            node = node.setdefault(key, {})
        dtype = jax.eval_shape(jax.random.key, 0).dtype if "key" in dtype else jnp.dtype(dtype)
        node[last] = jax.ShapeDtypeStruct(tuple(shape), dtype)
    return root
