"""What the two examples on a pretrained ResNet-18 share: the model, the data and one step."""

import digits
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import resnet

import unifreeze

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # ImageNet's


def add_options(parser, steps):
    parser.add_argument("--framework", choices=resnet.FRAMEWORKS, default="linen")
    parser.add_argument("--steps", type=int, default=steps, help="training steps")
    parser.add_argument("--batch", type=int, default=32, help="images in each step")
    # From 33 to 64 pixels the widest layers see 2 x 2 maps, which XLA's CPU convolution is slow on.
    parser.add_argument("--size", type=int, default=72, help="pixels a side to scale digits up to")


def load_model(framework, size):
    """The ImageNet model with a new head of zeros, and a function that runs it on 8 x 8 digits."""
    shapes, apply = eqx.filter_eval_shape(resnet.build, framework, 10)
    blank = jax.tree.map(
        lambda x: jax.device_put(np.zeros(x.shape, x.dtype)) if hasattr(x, "shape") else x, shapes
    )
    model, report = unifreeze.transfer(resnet.download(), blank, reset="@head")
    print(report, flush=True)

    def run(model, images, train=False):
        images = jax.image.resize(images, (len(images), size, size), "bilinear")
        return apply(model, (images[..., None] - MEAN) / STD, train)

    return model, run


def make_step(run, tx, spec, batch_statistics=True):
    """A training step that skips the gradients of what `spec` freezes."""

    def loss_fn(model, images, labels):
        logits, model = run(model, images, train=batch_statistics)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), model

    # Frozen BatchNorm layers keep ImageNet's statistics, and trained ones learn the digits'.
    value_and_grad = unifreeze.value_and_grad(
        unifreeze.hold_norms(loss_fn, spec), spec, has_aux=True
    )

    @eqx.filter_jit  # `jax.jit`, which also lets the non-arrays of an Equinox model through
    def step(model, state, batch):
        (loss, model), grads = value_and_grad(model, *batch)
        updates, state = tx.update(grads, state, model)
        return unifreeze.apply_updates(model, updates), state, loss

    return step


def accuracy(run, model, data):
    images, labels = data
    logits = [eqx.filter_jit(logits_of)(run, model, part) for part in np.split(images, 6)]
    return digits.accuracy(jnp.concatenate(logits), labels)


def logits_of(run, model, images):
    return run(model, images)[0]
