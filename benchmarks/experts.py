"""A scanned stack of mixtures of experts, and the way a user would split one by hand."""

import jax
import jax.numpy as jnp
import numpy as np

DEPTH, EXPERTS, WIDTH, HIDDEN, TOKENS = 4, 16, 512, 1024, 128
SPEC = "train blocks[:].experts.*[2:6:3]"
TRAINED = np.array([2, 5])
FROZEN = np.setdiff1d(np.arange(EXPERTS), TRAINED)


def weights():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal((DEPTH, *shape), np.float32) * np.float32(0.04)

    experts = {"up": normal(EXPERTS, WIDTH, HIDDEN), "down": normal(EXPERTS, HIDDEN, WIDTH)}
    return {"blocks": {"router": normal(WIDTH, EXPERTS), "experts": experts}}


def batch():
    return tuple(np.random.default_rng(1).standard_normal((2, TOKENS, WIDTH), np.float32))


def dense(experts, x, gates, numbers):
    """Every token goes through every expert. `numbers` says which these experts are."""
    hidden = jax.nn.relu(jnp.einsum("td,edh->eth", x, experts["up"]))
    return jnp.einsum("eth,ehd->etd", hidden * gates.T[numbers, :, None], experts["down"]).sum(0)


def ragged(experts, x, gates, numbers):
    """Each token goes through its best expert, if that is one of these."""
    places = np.full(EXPERTS, len(numbers))
    places[numbers] = np.arange(len(numbers))
    chosen = jnp.asarray(places)[gates.argmax(1)]
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=len(numbers))
    hidden = jax.nn.relu(jax.lax.ragged_dot(x[order], experts["up"], sizes))
    result = jax.lax.ragged_dot(hidden, experts["down"], sizes)[jnp.argsort(order)]
    return jnp.where((chosen < len(numbers))[:, None], result * gates.max(1, keepdims=True), 0)


def loss(mix, params, batch):
    def block(x, layer):
        gates, experts = jax.nn.softmax(x @ layer["router"]), layer["experts"]
        if not isinstance(experts, tuple):
            return x + mix(experts, x, gates, np.arange(EXPERTS)), None
        return x + mix(experts[0], x, gates, FROZEN) + mix(experts[1], x, gates, TRAINED), None

    return jnp.mean((jax.lax.scan(block, batch[0], params["blocks"])[0] - batch[1]) ** 2)


def split(params):
    def take(numbers):
        return {name: array[:, numbers] for name, array in params["blocks"]["experts"].items()}

    return take(TRAINED), params["blocks"] | {"experts": take(FROZEN)}


def join(trained, frozen):
    return {"blocks": frozen | {"experts": (frozen["experts"], trained)}}
