"""One Flax linen model, adapted by unifreeze and by qwix."""

import flax.linen as nn
import jax
import llama
import loops
import optax
import qwix
from flax.traverse_util import flatten_dict, unflatten_dict
from from_examples import llama_model
from lora_cases import BATCH, CONFIG, ours
from lora_settings import ALPHA, OURS, RANK, RULE


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        def linear(name, outputs, x):
            return nn.Dense(outputs, use_bias=False, name=name)(x)

        width, hidden = CONFIG.width, CONFIG.hidden
        kv = width // CONFIG.heads * CONFIG.kv_heads
        h = nn.RMSNorm(name="norm1")(x)
        q, k, v = linear("q", width, h), linear("k", kv, h), linear("v", kv, h)
        x += linear("o", width, llama_model.attend(CONFIG, q, k, v))
        h = nn.RMSNorm(name="norm2")(x)
        gated = nn.silu(linear("gate", hidden, h)) * linear("up", hidden, h)
        return x + linear("down", width, gated), None


class Llama(nn.Module):
    scanned: bool

    @nn.compact
    def __call__(self, tokens):
        table = nn.Embed(CONFIG.vocabulary, CONFIG.width, name="embed")
        x = table(tokens)
        if self.scanned:
            stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(Block, length=CONFIG.depth, **stacked)(name="blocks")(x, None)
        else:
            for i in range(CONFIG.depth):
                x, _ = Block(name=f"blocks_{i}")(x)
        return table.attend(nn.RMSNorm(name="norm")(x))


def _loss_of(net):
    def loss(params, batch):
        logits = net.apply({"params": params}, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    return loss


def recipes(scanned):
    net, batch = Llama(scanned), llama.batch(CONFIG, *BATCH)
    weights = llama.drawn(jax.eval_shape(net.init, jax.random.key(0), batch[0])["params"])
    halves = ours(_loss_of(net), weights, f"train @blocks {RULE}")

    provider = qwix.LoraProvider(
        module_path=r"blocks.*/(q|k|v|o|gate|up|down)", rank=RANK, alpha=ALPHA
    )
    factors = {
        (*path[:-2], "_".join(path[-2:])): array
        for path, array in flatten_dict(halves.trainable).items()
        if array is not None
    }
    theirs = loops.by_hand(
        _loss_of(qwix.apply_lora_to_model(net, provider)),
        (factors, flatten_dict(weights)),
        lambda factors, weights: unflatten_dict(weights | factors),
    )
    return {OURS: loops.plain(halves, batch), "qwix": loops.plain(theirs, batch)}
