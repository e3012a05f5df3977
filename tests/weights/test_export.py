"""`export`: what comes back out is what went in, and what cannot is an error."""

import json
import random as randomness

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import zoo
from flax import nnx
from flax.serialization import to_bytes
from flax.training.train_state import TrainState
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import unifreeze
from unifreeze import CheckpointError, MismatchError, SpecError, SpecWarning, export, transfer

pytestmark = pytest.mark.usefixtures("either_way")
RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def assert_same_bits(found, expected):
    def bits(arrays):
        return {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}

    assert bits(found) == bits(expected)


@pytest.fixture
def exported(tmp_path):
    def exported(params, like, **options):
        export(tmp_path / "out.safetensors", params, like, **options)
        return load_file(tmp_path / "out.safetensors")

    return exported


def drawn(seed):
    """A file in PyTorch's form, a model with the same numbers, and the rename between them."""
    draw, rng = randomness.Random(seed), np.random.default_rng(seed)
    depth, experts, width = draw.randint(2, 4), draw.choice([0, 2, 3]), draw.choice([4, 6])
    dtype = draw.choice([np.float32, jnp.bfloat16, np.float16])
    wider = draw.choice([dtype, np.float32])
    splits, joins, has_bias, alternates = (draw.random() < 0.5 for _ in range(4))
    stacks_experts, axis = draw.random() < 0.5, draw.choice([None, 0, 0, 1])
    order = draw.sample(range(depth), depth) if draw.random() < 0.5 else None
    axis = 0 if axis == 1 and (depth == width or experts or not has_bias) else axis
    file = {}

    def stored(name, *shape):
        file[name] = rng.normal(size=shape).astype(dtype)
        return file[name].astype(wider)

    def linear(name, inputs, outputs):
        layer = {"kernel": stored(f"{name}.weight", outputs, inputs).T}
        return layer | ({"bias": stored(f"{name}.bias", outputs)} if has_bias else {})

    def stack(layers, axis=0):
        return jax.tree.map(lambda *arrays: np.stack(arrays, axis), *layers)

    cuts = [slice(0, width), slice(width, width + 2), slice(width + 2, width + 4)]
    inner = {"attn.o": "attn.out"}
    inner |= {
        f"attn.qkv[{x.start}:{x.stop}]": f"attn.{n}"
        for x, n in zip(cuts, "qkv", strict=True)
        if splits
    }
    if joins:
        first, second = ("::2", "1::2") if alternates else (":5", "5:")
        inner |= {"gate": f"gate_up[{first}]", "up": f"gate_up[{second}]"}

    def block(name):
        qkv = linear(f"{name}.attn.qkv", width, width + 4)
        parts = {
            n: jax.tree.map(lambda a, x=x: a[..., x], qkv) for x, n in zip(cuts, "qkv", strict=True)
        }
        found = {
            "attn": (parts if splits else {"qkv": qkv})
            | {"out": linear(f"{name}.attn.o", width, width)}
        }
        found["norm"] = {"scale": stored(f"{name}.norm.weight", width)}
        mlp = {n: linear(f"{name}.{n}", width, 5) for n in ("gate", "up")}

        def joined(a, b):
            return np.stack([a, b], -1 if alternates else -2).reshape(*a.shape[:-1], 10)

        found |= {"gate_up": jax.tree.map(joined, *mlp.values())} if joins else mlp
        if experts:
            listed = [{"fc": linear(f"{name}.experts.{e}.fc", width, 7)} for e in range(experts)]
            found["experts"] = stack(listed) if stacks_experts else listed
        return found

    blocks = [block(f"model.h.{i}") for i in range(depth)]
    blocks = [blocks[i] for i in order] if order else blocks
    model = {
        "embed": {"embedding": stored("model.wte.weight", 9, width)},
        "layers": blocks if axis is None else stack(blocks, axis),
    }
    rename = {"wte": "embed"}
    for new, old in enumerate(order) if order else [("*", "*")]:
        rename[f"h.{old}"] = f"layers.{new}"
        rename |= {f"h.{old}.{a}": f"layers.{new}.{b}" for a, b in inner.items()}
    return file, model, rename


@pytest.mark.halved
@pytest.mark.parametrize("seed", range(40))
def test_a_transfer_and_an_export_give_the_original_bits(seed, tmp_path, exported):
    file, model, rename = drawn(seed)
    save_file(file, like := tmp_path / "like.safetensors")
    loaded = transfer(like, jax.tree.map(np.zeros_like, model), rename=rename)[0]
    jax.tree.map(np.testing.assert_array_equal, loaded, model)
    # Its values must not be what the export copies.
    save_file({name: np.zeros_like(array) for name, array in file.items()}, like)
    assert_same_bits(exported(loaded, like, rename=rename), file)

    # The other way round, the stacks and the fused layers are in the file.
    pairs = jax.tree.leaves_with_path(model)
    flat = {jax.tree_util.keystr(k, simple=True, separator="."): x for k, x in pairs}
    back = {new: f"model.{old}" for old, new in rename.items()}
    shapes = jax.eval_shape(lambda: model)
    assert_same_bits(exported(file, shapes, rename=back), flat)


@pytest.mark.parametrize(
    "like", ["haiku", "linen", "nnx"]
)  # Equinox's state has no names in a file.
@pytest.mark.parametrize("framework", zoo.FRAMEWORKS)
def test_statistics_go_back_as_they_came(framework, like, tmp_path):
    ours, theirs = zoo.build("convnet", framework, seed=1), zoo.build("convnet", like)
    export(tmp_path / "out", ours.params, theirs.params)
    loaded = transfer(tmp_path / "out", theirs.params)[0]
    for key, array in theirs.to_reference(loaded).items():
        np.testing.assert_allclose(array, zoo.weights("convnet", 1)[key], rtol=1e-6)


def test_a_count_of_batches_stays(exported):
    like = {f"bn.{name}": random(3) for name in ("weight", "bias", "running_mean", "running_var")}
    like["bn.num_batches_tracked"] = np.array(17)
    model = transfer(like, nnx.Dict(bn=nnx.BatchNorm(3, rngs=nnx.Rngs(0))))[0]
    assert_same_bits(exported(model, like), like)


def test_a_hub_folder_gets_its_shards_and_its_other_files(tmp_path):
    (hub := tmp_path / "hub").mkdir()
    shards = {f"model-0000{i + 1}-of-00002.safetensors": f"layers.{i}.weight" for i in range(2)}
    for shard, name in shards.items():
        save_file({name: np.zeros((4, 3), jnp.bfloat16)}, hub / shard, {"format": "pt"})
    index = {"weight_map": {name: shard for shard, name in shards.items()}}
    (hub / "model.safetensors.index.json").write_text(json.dumps(index))
    (hub / "config.json").write_text("{}")
    params = {"layers": {"kernel": jnp.asarray(random(2, 3, 4))}}
    with pytest.raises(CheckpointError, match="never writes over its own source"):
        export(hub, params, hub)
    report = export(tmp_path / "out", params, hub)
    assert report.actions["layers.1.weight"] == (
        "copied",
        "unstacked",
        "transposed",
        "cast to bfloat16",
    )
    assert sorted(x.name for x in (tmp_path / "out").iterdir()) == sorted(
        x.name for x in hub.iterdir()
    )
    for kernel, (shard, name) in zip(params["layers"]["kernel"], shards.items(), strict=True):
        expected = {name: np.asarray(kernel.T.astype(jnp.bfloat16))}
        assert_same_bits(load_file(tmp_path / "out" / shard), expected)
        assert safe_open(tmp_path / "out" / shard, "numpy").metadata() == {"format": "pt"}


def test_nothing_of_like_stays_unfilled(tmp_path, exported):
    like = {"fc.weight": random(2, 3), "pooler.weight": random(3, 3), "ids": np.arange(3)}
    params = {"fc": {"kernel": random(3, 2)}}
    with pytest.raises(MismatchError, match=r"keep=.*\n  ids, pooler.weight"):
        export(tmp_path / "out", params, like)
    assert not list(tmp_path.iterdir())
    expected = like | {"fc.weight": params["fc"]["kernel"].T.copy()}
    assert_same_bits(exported(params, like, keep="pooler, ids"), expected)
    expected["fc.weight"][0] = like["fc.weight"][0]
    assert_same_bits(exported(params, like, keep="pooler, ids, fc.weight[0]"), expected)
    with pytest.raises(MismatchError, match="only their shapes"):
        exported(params, jax.eval_shape(lambda: like), keep="pooler, ids")


def test_parameters_without_a_place_give_a_warning(exported):
    params = {"fc": {"kernel": random(3, 2)}, "value_head": {"kernel": random(3, 1)}}
    with pytest.warns(SpecWarning, match=r"the export lacks them.*\n  value_head.weight"):
        exported(params, {"fc.weight": random(2, 3)})


def test_ties_are_those_of_like(exported):
    table = random(5, 3)
    tied = nnx.Dict(embed=nnx.Embed(5, 3, rngs=nnx.Rngs(0)))
    tied.unembed = tied.embed
    tied.embed.embedding[...] = table
    copies = {"embed.weight": table, "unembed.weight": table}
    assert_same_bits(exported(tied, jax.tree.map(np.zeros_like, copies)), copies)
    assert_same_bits(exported(copies, tied), {"embed.embedding": table})

    like, rename = {"embed.weight": 0 * table}, {"embed": ["embed", "head"]}
    untied = {"embed": {"embedding": table}, "head": {"kernel": table.T}}
    assert_same_bits(exported(untied, like, rename=rename), {"embed.weight": table})
    with pytest.raises(SpecError, match=r"'embed.weight' and 'head.weight' differ"):
        exported(untied | {"head": {"kernel": -table.T}}, like, rename=rename)


def test_a_table_that_like_holds_twice_is_written_twice(exported):
    table, tuned = random(5, 3), {"embed": {"embedding": random(5, 3)}}
    like = {"embed.weight": table, "lm_head.weight": table.copy()}
    assert_same_bits(exported(tuned, like), dict.fromkeys(like, tuned["embed"]["embedding"]))
    for params, other in [
        (tuned, like | {"lm_head.weight": -table}),
        (tuned, jax.tree.map(np.zeros_like, like)),
        (tuned | {"head": {"kernel": random(3, 5)}}, like),
    ]:
        with pytest.raises(MismatchError, match=r"like has:\n  lm_head.weight"):
            exported(params, other)


def test_a_copy_is_treated_as_its_table_is(exported):
    table, tuned, head = random(5, 3), random(5, 3), random(5, 3)
    like = {f"{name}.weight": table.copy() for name in ("embed", "decoder.embed", "lm_head")}
    params = {"embed": {"embedding": tuned}}
    assert_same_bits(
        exported(params, like, convert={"embed": np.negative}), dict.fromkeys(like, -tuned)
    )
    assert_same_bits(exported(params, like, keep="embed"), like)
    found = exported(params | {"lm_head": {"kernel": head.T}}, like)
    assert_same_bits(found, dict.fromkeys(like, tuned) | {"lm_head.weight": head})
    larger = {"embed": {"embedding": random(7, 3)}, "out": {"kernel": random(3, 7)}}
    with pytest.raises(MismatchError, match="Nothing in params fills"):
        exported(larger, like, shrink="**")


def test_a_padded_vocabulary_is_cut_back_only_if_asked(exported):
    like = {"head.weight": random(5, 3)}
    params = transfer(like, {"head": {"kernel": random(3, 8)}}, grow="head")[0]
    with pytest.raises(MismatchError, match="cut it back with shrink="):
        exported(params, like)
    assert_same_bits(exported(params, like, shrink="head"), like)


def test_a_sum_goes_back_only_by_convert(exported):
    like = {"cell.bias_ih": random(4), "cell.bias_hh": random(4)}
    params, rename = (
        {"cell": {"bias": random(4)}},
        {"**.bias_ih": "**.bias", "**.bias_hh": "**.bias"},
    )
    for keep in (None, "**.bias_hh"):
        with pytest.raises(SpecError, match=r"sends both.*convert=.*np.zeros_like"):
            exported(params, like, rename=rename, keep=keep)
    found = exported(params, like, rename=rename, convert={"**.bias_hh": np.zeros_like})
    assert_same_bits(
        found, {"cell.bias_ih": params["cell"]["bias"], "cell.bias_hh": np.zeros(4, "f")}
    )


def test_halves_keep_their_master_copy(exported):
    params = {"layers": {"kernel": jnp.ones((3, 2, 4), jnp.bfloat16)}}
    trainable, frozen = unifreeze.partition(params, "train layers[-1]", master=jnp.float32)
    like = {f"layers.{i}.weight": np.ones((4, 2), "f") for i in range(3)}
    found = exported((jax.tree.map(lambda x: x + 2**-20, trainable), frozen), like)
    assert_same_bits(found, like | {"layers.2.weight": np.full((4, 2), 1 + 2**-20, "f")})


def test_a_failure_half_way_leaves_the_last_export(tmp_path, exported):
    like = {"a.weight": np.zeros((2, 2), np.float16), "b.weight": np.zeros((2, 2), np.float16)}
    before = exported(like, like)
    with pytest.raises(SpecError, match="float16, which cannot hold"):
        exported({"a.weight": random(2, 2), "b.weight": np.full((2, 2), 1e6, "f")}, like)
    assert [file.name for file in tmp_path.iterdir()] == ["out.safetensors"]
    assert_same_bits(load_file(tmp_path / "out.safetensors"), before)


def test_a_train_state_gives_its_weights_but_is_no_like(tmp_path, exported):
    params = {"fc": {"kernel": random(3, 2)}}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(1.0))
    found = exported(state, {"fc.weight": random(2, 3)})
    assert_same_bits(found, {"fc.weight": params["fc"]["kernel"].T})
    (tmp_path / "state").write_bytes(to_bytes(state))
    with pytest.raises(MismatchError, match="is a train state"):
        exported(params, tmp_path / "state")
