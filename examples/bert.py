"""A BERT classifier in Flax NNX, with names of its own."""

import jax
import jax.numpy as jnp
from flax import nnx


class Block(nnx.Module):
    def __init__(self, config, rngs):
        width, hidden, epsilon = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self.attention = nnx.MultiHeadAttention(
            config.num_attention_heads, width, decode=False, keep_rngs=False, rngs=rngs
        )
        self.norm1 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.up = nnx.Linear(width, hidden, rngs=rngs)
        self.down = nnx.Linear(hidden, width, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)

    def __call__(self, x, mask):
        x = self.norm1(x + self.attention(x, mask=mask))
        return self.norm2(x + self.down(jax.nn.gelu(self.up(x), approximate=False)))


class Classifier(nnx.Module):
    """Its blocks are one stack, which `scan` runs."""

    def __init__(self, config, rngs):
        width = config.hidden_size
        self.words = nnx.Embed(config.vocab_size, width, rngs=rngs)
        self.positions = nnx.Embed(config.max_position_embeddings, width, rngs=rngs)
        self.segments = nnx.Embed(config.type_vocab_size, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, epsilon=config.layer_norm_eps, rngs=rngs)
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.pooler = nnx.Linear(width, width, rngs=rngs)
        self.head = nnx.Linear(width, config.num_labels, rngs=rngs)

    def __call__(self, tokens, is_token):
        x = self.words(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        x = self.norm(x + self.segments(jnp.zeros_like(tokens)))
        mask = is_token[:, None, None, :]
        scan = nnx.scan(lambda x, b: b(x, mask), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(jnp.tanh(self.pooler(scan(x, self.blocks)[:, 0])))
