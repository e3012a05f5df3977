"""Carry a PyTorch fine-tuning recipe and its weights to JAX, train both, and compare them.

It needs torch and transformers. The first run downloads sentence-transformers/all-MiniLM-L6-v2
(91 MB) from the Hugging Face hub.
"""

import itertools

import bert
import jax
import numpy as np
import optax
import torch
import transformers
from flax import nnx
from tqdm import tqdm

import unifreeze

CHECKPOINT = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH = 20, 16
LAYER = "bert.encoder.layer.*"
RENAME = {
    "bert.embeddings.word_embeddings": "words",
    "bert.embeddings.position_embeddings": "positions",
    "bert.embeddings.token_type_embeddings": "segments",
    "bert.embeddings.LayerNorm": "norm",
    f"{LAYER}.attention.self": "blocks.*.attention",
    f"{LAYER}.attention.output.dense": "blocks.*.attention.out",
    f"{LAYER}.attention.output.LayerNorm": "blocks.*.norm1",
    f"{LAYER}.intermediate.dense": "blocks.*.up",
    f"{LAYER}.output.dense": "blocks.*.down",
    f"{LAYER}.output.LayerNorm": "blocks.*.norm2",
    "bert.pooler.dense": "pooler",
    "classifier": "head",
}


def pytorch_recipe():
    """A model and its optimizer, as a script that knows nothing of unifreeze makes them."""
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification.from_pretrained(CHECKPOINT, num_labels=2)
    model.eval()  # The two frameworks would draw different dropout masks.
    layers = model.bert.encoder.layer
    model.bert.embeddings.requires_grad_(False)
    layers[:2].requires_grad_(False)
    parts = [(model.classifier, 1e-3), (model.bert.pooler, 1e-4)]
    parts += [(layer, 1e-4 * 0.8**depth) for depth, layer in enumerate(layers[:1:-1])]
    groups = []
    for part, lr in parts:
        matrices = [p for p in part.parameters() if p.ndim > 1]
        vectors = [p for p in part.parameters() if p.ndim == 1]
        groups += [{"params": matrices, "lr": lr}, {"params": vectors, "lr": lr, "weight_decay": 0}]
    return model, torch.optim.AdamW(groups, weight_decay=0.1, eps=1e-6)


def make_batches():
    """Sentences from a template, labelled by whether they praise. The last batch is held out."""
    things = ["film", "soup", "hotel room", "concert", "book", "train ride", "lecture", "coffee"]
    degrees = ["", "quite ", "really ", "in the end ", "to my surprise ", "as usual "]
    verdicts = ["dull", "lovely", "awful", "superb", "a waste", "a joy", "poor", "excellent"]
    rows = list(itertools.product(things, degrees, range(len(verdicts))))
    texts = [f"The {thing} was {degree}{verdicts[i]}." for thing, degree, i in rows]
    labels = np.array([i % 2 for _, _, i in rows])
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHECKPOINT)
    encoded = tokenizer(texts, padding=True, return_tensors="np")
    order = np.random.default_rng(0).permutation(len(rows))[: (STEPS + 1) * BATCH]
    columns = encoded["input_ids"], encoded["attention_mask"] == 1, labels
    return [tuple(column[i] for column in columns) for i in order.reshape(-1, BATCH)]


def adamw(lr, betas, eps, weight_decay, **switches):
    """optax's form of the options of `torch.optim.AdamW`."""
    assert not (switches["amsgrad"] or switches["maximize"])
    return optax.adamw(lr, *betas, eps=eps, weight_decay=weight_decay)


def train_in_torch(model, optimizer, batches):
    losses = []
    for batch in tqdm(batches, "PyTorch"):
        tokens, is_token, labels = map(torch.from_numpy, batch)
        optimizer.zero_grad()
        loss = model(tokens, is_token, labels=labels).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return np.array(losses)


def train_in_jax(model, spec, settings, batches):
    def loss_fn(model, tokens, is_token, labels):
        logits = model(tokens, is_token)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    tx = unifreeze.optimizer(model, spec, {name: adamw(**x) for name, x in settings.items()})

    @jax.jit
    def step(model, state, batch):
        loss, grads = unifreeze.value_and_grad(loss_fn, spec)(model, *batch)
        updates, state = tx.update(grads, state, model)
        return unifreeze.apply_updates(model, updates), state, loss

    state, losses = tx.init(model), []
    for batch in tqdm(batches, "JAX"):
        model, state, loss = step(model, state, batch)
        losses.append(float(loss))
    return model, np.array(losses)


def distance(first, second):
    """The Euclidean distance between two trees of arrays, and their largest difference."""
    gaps = jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b), first, second))
    return np.sqrt(sum(np.sum(gap**2) for gap in gaps)), max(gap.max() for gap in gaps)


def main():
    transformers.logging.set_verbosity_error()
    jax.config.update("jax_default_matmul_precision", "highest")
    model, optimizer = pytorch_recipe()
    *batches, (tokens, is_token, _) = make_batches()

    spec, settings = unifreeze.from_torch(model, optimizer)
    shapes = nnx.eval_shape(lambda: bert.Classifier(model.config, nnx.Rngs(0)))
    start, report = unifreeze.transfer(model, shapes, rename=RENAME)
    ported = unifreeze.port(spec, model, start, rename=RENAME)

    print(f"PyTorch's flags and {len(optimizer.param_groups)} parameter groups, as a spec:\n{spec}")
    for name, options in settings.items():
        print(f"  {name}: lr {options['lr']:g}, weight decay {options['weight_decay']:g}")
    print(f"\nThe same for the scanned NNX model:\n{ported}")
    print(f"\nWeights: {str(report).splitlines()[0]}")
    counts = sum(p.numel() for p in model.parameters() if p.requires_grad)
    print(
        f"Trainable: {counts:,} in PyTorch, {unifreeze.summary(start, ported).trainable:,} in JAX"
    )

    torch_losses = train_in_torch(model, optimizer, batches)
    tuned, jax_losses = train_in_jax(start, ported, settings, batches)

    tuned_in_torch, _ = unifreeze.transfer(model, shapes, rename=RENAME)
    with torch.no_grad():
        logits = model(torch.from_numpy(tokens), torch.from_numpy(is_token)).logits.numpy()
    moved, _ = distance(start, tuned_in_torch)
    apart, largest = distance(tuned, tuned_in_torch)
    gaps = {
        "losses": np.abs(torch_losses - jax_losses).max(),
        "held-out logits": np.abs(logits - tuned(tokens, is_token)).max(),
        "weights": largest,
    }
    for name, losses in (("PyTorch", torch_losses), ("JAX", jax_losses)):
        print(f"Loss in {name}: {losses[0]:.6f} at step 1, {losses[-1]:.6f} at step {STEPS}")
    print("Largest difference:", ", ".join(f"{name} {gap:.1e}" for name, gap in gaps.items()))
    print(f"The weights moved by {moved:.3f}, and ended {apart:.1e} apart (Euclidean distances)")
    return gaps, apart / moved, jax_losses


if __name__ == "__main__":
    main()
