"""Add 16 tokens to a pretrained model and train their embeddings alone (Flax linen).

The model was ported from PyTorch, so its parameters hold an int32 table that `jax.grad` refuses.
The table needs no rule here, and the optimizer keeps state for the 16 new rows only.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import unifreeze

OLD_TOKENS, NEW_TOKENS, WIDTH, LENGTH = 57_529, 16, 8, 4
SPEC = f"train embed.weight[-{NEW_TOKENS}:]"


def relative_positions(key):
    positions = jnp.arange(LENGTH, dtype=jnp.int32)
    return positions[:, None] - positions + LENGTH - 1


class DocumentModel(nn.Module):
    tokens: int

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.tokens, WIDTH, name="embed")(tokens)
        index = self.param("relative_position_index", relative_positions)
        table = self.param("relative_position_table", nn.initializers.ones, (2 * LENGTH - 1,))
        x = x + nn.softmax(x @ x.mT + table[index]) @ x
        return nn.Dense(2, name="head")(x)


def main():
    # Each new token, beside old ones, is to be tagged as odd or even.
    tokens = np.random.default_rng(0).integers(OLD_TOKENS, size=(NEW_TOKENS, LENGTH))
    tokens[:, 0] = OLD_TOKENS + np.arange(NEW_TOKENS)
    tags = np.arange(NEW_TOKENS) % 2

    pretrained = jax.jit(DocumentModel(OLD_TOKENS).init)(jax.random.key(0), tokens % OLD_TOKENS)
    model = DocumentModel(OLD_TOKENS + NEW_TOKENS)
    fresh = jax.jit(model.init)(jax.random.key(1), tokens)
    start, report = unifreeze.transfer(pretrained, fresh, grow="embed")
    print(report)
    print(unifreeze.summary(start, SPEC))

    def loss_fn(params):
        logits = model.apply(params, tokens)[:, 0]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tags).mean()

    tx = unifreeze.optimizer(start, SPEC, optax.adamw(5e-2))

    @jax.jit
    def step(params, state):
        loss, grads = unifreeze.value_and_grad(loss_fn, SPEC)(params)
        updates, state = tx.update(grads, state, params)
        return unifreeze.apply_updates(params, updates), state, loss

    params, state, losses = start, tx.init(start), []
    for _ in range(50):
        params, state, loss = step(params, state)
        losses.append(loss)
    print(f"Loss: {losses[0]:.4f} before, {losses[-1]:.4f} after")
    print(f"Optimizer state: {sum(leaf.nbytes for leaf in jax.tree.leaves(state)):,} bytes")
    return pretrained, start, params


if __name__ == "__main__":
    main()
