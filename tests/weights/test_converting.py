"""Arrays that do not match one to one. Every expected value is made by hand, with NumPy."""

import io
import pickle
import sys

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import save_file

from unifreeze import MismatchError, SpecError, SpecWarning, TransferReport, transfer
from unifreeze.weights.values import progress

pytestmark = pytest.mark.usefixtures("either_way")
RNG = np.random.default_rng(0)
QKV = {"**.qkv[:4]": "**.query", "**.qkv[4:8]": "**.key", "**.qkv[8:]": "**.value"}


def random(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def dense(inputs=3, outputs=5):
    return {"kernel": random(inputs, outputs), "bias": random(outputs)}


def stack(layers, axis=0):
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis), *layers)


def assert_gives(source, expected, **options):
    """The target is `expected` with zeros. It gives the report."""
    result, report = transfer(source, jax.tree.map(np.zeros_like, expected), **options)
    jax.tree.map(np.testing.assert_array_equal, result, expected)
    return report


def backwards(rename):
    return {new: old for old, new in rename.items()}


def attention(heads=None):
    """A fused layer in PyTorch's layout, and the same as three of Flax's."""
    weight, bias = random(12, 4), random(12)
    separate = {
        name: {
            "kernel": weight[4 * i : 4 * i + 4].T.reshape(4, *heads or [4]),
            "bias": bias[4 * i : 4 * i + 4].reshape(heads or 4),
        }
        for i, name in enumerate(["query", "key", "value"])
    }
    return {"qkv": {"weight": weight, "bias": bias}}, separate


@pytest.mark.parametrize("heads", [None, (2, 2)])
@pytest.mark.parametrize("stacked", [(False, False), (False, True), (True, False), (True, True)])
def test_a_fused_layer_is_split_and_joined(heads, stacked):
    fused, separate = (
        {"layers": stack(layers) if is_stacked else list(layers)}
        for layers, is_stacked in zip(
            zip(*(attention(heads) for _ in range(3)), strict=True), stacked, strict=True
        )
    )
    assert assert_gives(fused, separate, rename=QKV).unused == ()
    assert_gives(separate, fused, rename=backwards(QKV))


def test_the_outputs_of_a_conv1d_are_its_columns():
    """The parts are square, and both dicts have PyTorch's names."""
    weight, bias = random(4, 12), random(12)
    fused = {"attn": {"c_attn": {"weight": weight, "bias": bias}}}
    rename = {old.replace("qkv", "c_attn"): new for old, new in QKV.items()}
    linear = {
        name: {"weight": weight[:, 4 * i :][:, :4].T, "bias": bias[4 * i :][:4]}
        for i, name in enumerate(["query", "key", "value"])
    }
    assert_gives(fused, {"attn": linear}, rename=rename)
    assert_gives({"attn": linear}, fused, rename=backwards(rename))


def test_bare_fused_arrays_and_one_wildcard_for_both():
    fused, separate = attention((2, 2))
    fused = {f"attn.in_proj_{name}": array for name, array in fused["qkv"].items()}
    rename = {old.replace("qkv", "in_proj_*"): f"{new}.*" for old, new in QKV.items()}
    assert_gives(fused, {"attn": separate}, rename=rename)


def test_outputs_that_alternate_and_outputs_on_several_axes():
    fused = dense(3, 8)
    halves = {name: jax.tree.map(lambda x, i=i: x[..., i::2], fused) for i, name in enumerate("ab")}
    rename = {"ab[::2]": "a", "ab[1::2]": "b"}
    assert_gives({"ab": fused}, halves, rename=rename)
    assert_gives(halves, {"ab": fused}, rename=backwards(rename))

    general = nnx.Dict(qkv=nnx.LinearGeneral(4, (3, 2, 2), rngs=nnx.Rngs(0)))
    separate, x = attention()[1], random(4)
    loaded = transfer(separate, general, rename=backwards(QKV))[0]
    expected = [x @ layer["kernel"] + layer["bias"] for layer in separate.values()]
    np.testing.assert_allclose(loaded.qkv(x).reshape(3, 4), expected, atol=1e-5)
    assert_gives(loaded, separate, rename=QKV)


def test_outputs_that_no_entry_takes_are_unused_or_unfilled():
    fused, separate = attention()
    del separate["key"]
    rename = {"qkv[:4]": "query", "qkv[8:]": "value"}
    report = assert_gives(fused, separate, rename=rename)
    assert report.unused == ("qkv.bias[4:8]", "qkv.weight[4:8]")
    with pytest.raises(MismatchError, match=r"own values:\n  qkv.bias\[4:8\], qkv.weight\[4:8\]"):
        transfer(separate, fused, rename=backwards(rename))
    ones = jax.tree.map(np.ones_like, fused)
    result = transfer(separate, ones, rename=backwards(rename), reset="qkv.*[4:8]")[0]
    fused["qkv"]["weight"][4:8] = 1
    np.testing.assert_array_equal(result["qkv"]["weight"], fused["qkv"]["weight"])


def test_the_axis_of_outputs_is_not_guessed():
    """Each expert's matrix is square, and has a name of its own."""
    fused = random(3, 4, 4)
    source = {"experts": {"gate_up_proj": fused}, "router": {"weight": random(3, 4)}}
    rename = {"**.gate_up_proj[:2]": "**.gate.kernel", "**.gate_up_proj[2:]": "**.up.kernel"}

    def target(stored):
        experts = {"gate": {"kernel": stored[..., :2]}, "up": {"kernel": stored[..., 2:]}}
        return {"experts": experts, "router": {"kernel": source["router"]["weight"].T}}

    with pytest.raises(SpecError, match=r"'same' if it is axis 2, or 'transposed' if it is axis 1"):
        transfer(source, target(fused), rename=rename)
    assert_gives(source, target(fused), rename=rename, layouts={"experts": "same"})
    assert_gives(source, target(fused.mT), rename=rename, layouts={"experts": "transposed"})


def test_brackets_do_not_pick_layers():
    model = {"layers": [dense(), dense()], "head": dense()}
    with pytest.raises(SpecError, match=r"dotted number, as in 'layers.5'"):
        transfer(model, model, rename={"layers[1]": "layers[0]"})


def test_a_name_may_have_brackets_of_its_own():
    a, b = dense(), dense()
    assert_gives({"a[0]": a, "b": b}, {"a": a, "b[1]": b}, rename={"a[0]": "a", "b": "b[1]"})


def block():
    return {"up": dense(3, 5), "down": dense(5, 3), "norm": {"scale": random(3)}}


@pytest.mark.parametrize("teacher_axis", [None, 0, 1])
@pytest.mark.parametrize("student_axis", [None, 0, 1])
@pytest.mark.parametrize("chosen", [(0, 5), (1, 2, 3, 6), (6, 5, 4, 3, 2, 1, 0)])
def test_a_student_from_chosen_layers(teacher_axis, student_axis, chosen):
    layers, head = [block() for _ in range(7)], dense()

    def model(layers, axis):
        return {"layers": layers if axis is None else stack(layers, axis), "head": head}

    rename = {f"layers.{old}": f"layers.{new}" for new, old in enumerate(chosen) if old != new}
    student = model([layers[i] for i in chosen], student_axis)
    report = assert_gives(model(layers, teacher_axis), student, rename=rename)
    assert len(report.unused) == 5 * (7 - len(chosen))


def test_one_layer_of_a_stack_comes_from_elsewhere():
    a, b, c, other = (block() for _ in range(4))
    source = {"layers": stack([a, b, c]), "other": other}
    report = assert_gives(source, {"layers": stack([a, other, c])}, rename={"other": "layers.1"})
    assert "layers.up.weight[1]" in report.unused
    assert_gives(source, {"h": stack([a, other, c])}, rename={"layers": "h", "other": "h.1"})


def test_a_number_in_an_entry_is_meant_as_written():
    """Layers numbered 1 to 3 would otherwise fill a stack of three."""
    layers = [block() for _ in range(4)]
    with pytest.raises(SpecError, match="leads to nothing"):
        transfer({"layers": layers}, {"layers": stack(layers[:3])}, rename={"layers.0": "layers.3"})


def test_an_entry_that_would_mix_two_layers_is_refused():
    teacher = {"layers": [block() for _ in range(4)]}
    student = {"layers": [{"fc": x["up"], "down": x["down"]} for x in teacher["layers"][::3]]}
    with pytest.raises(SpecError, match=r"'\*\*.up' reaches further than 'layers.3'"):
        transfer(teacher, student, rename={"layers.3": "layers.1", "**.up": "**.fc"})
    rename = {"layers.3": "layers.1", "**.up": "**.fc", "layers.3.up": "layers.1.fc"}
    assert_gives(teacher, student, rename=rename)


@pytest.mark.parametrize("form", [list, stack])
def test_an_entry_for_one_layer_displaces_one_for_all(form):
    layers = [block() for _ in range(4)]
    rename = {"h": "layers", "h.3": "layers.1"}
    assert_gives({"h": form(layers)}, {"layers": form(layers[::3])}, rename=rename)


@pytest.mark.parametrize("name", ["fc", "fc1"])
@pytest.mark.parametrize("form", [list, stack])
def test_layers_are_not_mixed_in_silence(name, form):
    def model(depth, name):
        return {"layers": form([{name: dense(3, 7), "down": dense(7, 3)} for _ in range(depth)])}

    inner = {f"layers.*.{name}": "layers.*.up"}
    with pytest.raises(SpecError, match="in its old layer"):
        transfer(model(4, name), model(2, "up"), rename={"layers.3": "layers.1"} | inner)
    swap = {"layers.0": "layers.1", "layers.1": "layers.0"}
    with pytest.warns(SpecWarning, match="in its old layer"):
        transfer(model(2, name), model(2, "up"), rename=swap | inner)


def test_an_inner_number_does_not_pass_for_that_of_the_layer():
    def model(depth, inner):
        return {"layers": [{"fc": dense(), "layers": {inner: dense()}} for _ in range(depth)]}

    rename = {"layers.3": "layers.1", "layers.*.layers.3": "layers.*.layers.2"}
    with pytest.raises(SpecError, match="in its old layer"):
        transfer(model(4, "3"), model(2, "2"), rename=rename)


def test_the_digit_in_a_name_displaces_nothing():
    source, target = {"enc": {"x1": dense()}, "a": dense()}, {"dec": {"x1": dense()}}
    with pytest.raises(SpecError, match="sends both"):
        transfer(source, target, rename={"enc": "dec", "a": "dec.x1"})


def test_all_arrays_of_a_stack_are_numbered_from_one_layer():
    layers = [{"norm": {"scale": random(4)}, "moe": dense(4, 5)} for _ in range(4)]
    target = {"layers": stack(layers[1:])}
    assert_gives(
        {f"block{i}": layers[i] for i in (1, 2, 3)},
        target,
        rename={f"block{i}": f"layers.{i}" for i in (1, 2, 3)},
    )
    del layers[0]["moe"]
    with pytest.raises(MismatchError, match=r"own values:\n  layers.moe.bias, layers.moe.weight"):
        transfer({"layers": layers}, target)


@pytest.mark.parametrize("outputs", [3, 4])
def test_a_stack_of_one_layer(outputs):
    layer = dense(3, outputs)
    listed = {"layers.0.weight": layer["kernel"].T, "layers.0.bias": layer["bias"]}
    keys = jax.random.split(jax.random.key(0), 1)
    model = nnx.Dict(layers=nnx.vmap(lambda key: nnx.Linear(3, outputs, rngs=nnx.Rngs(key)))(keys))
    loaded = transfer(listed, model)[0]
    np.testing.assert_array_equal(loaded.layers.kernel[0], layer["kernel"])
    assert_gives(loaded, listed)


def test_a_convolutions_outputs():
    weight = random(8, 8, 1)
    target = {"a": {"kernel": weight[:4].T}, "b": {"kernel": weight[4:].T}}
    assert_gives({"conv.weight": weight}, target, rename={"conv[:4]": "a", "conv[4:]": "b"})
    with pytest.raises(SpecError, match="counts down"):
        transfer({"conv.weight": weight}, target, rename={"conv[3::-1]": "a", "conv[4:]": "b"})


def test_a_conv1d_is_split_beside_another_that_is_the_other_way_round():
    fused, mlp = dense(4, 8), dense(4, 16)
    source = {
        f"{name}.{own}": layer[key]
        for name, layer in {"c_attn": fused, "c_fc": mlp}.items()
        for own, key in {"weight": "kernel", "bias": "bias"}.items()
    }
    k, v = (jax.tree.map(lambda x, i=i: x[..., i : i + 4], fused) for i in (0, 4))
    assert_gives(
        source, {"k": k, "v": v, "c_fc": mlp}, rename={"c_attn[:4]": "k", "c_attn[4:]": "v"}
    )


def test_a_list_inside_a_stack_keeps_its_own_numbers():
    blocks = [block() for _ in range(4)]
    source = {"layers": stack([{"mlp": [x["up"], x["down"]], "norm": x["norm"]} for x in blocks])}
    rename = {"layers.*.mlp.0": "layers.*.up", "layers.*.mlp.1": "layers.*.down"}
    assert_gives(source, {"layers": blocks}, rename=rename)


def test_a_scanned_cycle_goes_out_to_listed_layers():
    layers = [block() for _ in range(6)]
    cycle = {"layers": {"local": stack(layers[::2]), "global": stack(layers[1::2])}}
    rename = {f"layers.{i // 2}.{['local', 'global'][i % 2]}": f"layers.{i}" for i in range(6)}
    assert_gives(cycle, {"layers": layers}, rename=rename)
    assert_gives({"layers": layers}, cycle, rename=backwards(rename))


@pytest.mark.parametrize(("depth", "count"), [(2, 4), (2, 2), (3, 3)])
def test_layers_and_experts(depth, count):
    def expert():
        return {"up": {"kernel": random(3, 5)}, "down": {"kernel": random(5, 3)}}

    rest = [{"norm": {"scale": random(3)}, "router": dense(3, count)} for _ in range(depth)]
    listed = [x | {"experts": [expert() for _ in range(count)]} for x in rest]
    by_layer = [x | {"experts": stack(x["experts"])} for x in listed]
    both = {"layers": stack(by_layer)}
    for form in (listed, by_layer, stack(listed)):
        assert_gives({"layers": form}, both)
        assert_gives(both, {"layers": form})
    swapped = [x | {"experts": stack(x["experts"][::-1])} for x in listed]
    rename = {f"**.experts.{i}": f"**.experts.{count - 1 - i}" for i in range(count)}
    assert_gives(both, {"layers": stack(swapped)}, rename=rename)


def test_a_stack_moves_to_another_axis():
    layers = [block() for _ in range(4)]
    first, second = ({"layers": stack(layers, axis)} for axis in (0, 1))
    assert_gives(first, second)
    assert_gives(second, first)


def test_a_boxed_stack_moves_although_its_shapes_would_fit_as_they_are():
    layers = [dense(3, 3) for _ in range(3)]

    def boxed(axis):
        def box(array):
            return nn.Partitioned(
                array, tuple(np.insert([None] * (array.ndim - 1), axis, "layers"))
            )

        return {"layers": jax.tree.map(box, stack(layers, axis))}

    assert_gives(boxed(1), boxed(0))


def test_kernels_with_their_heads_first():
    query, out = random(6, 6), random(6, 6)
    source = {"attn": {"q_proj": {"weight": query}, "o_proj": {"weight": out}}}
    heads = query.reshape(2, 3, 6).mT
    gemma = {"attn": {"q_einsum": {"w": heads}, "o_proj": {"w": out.T.reshape(2, 3, 6)}}}
    rename = {"**.q_proj": "**.q_einsum"}
    assert_gives(source, gemma, rename=rename)
    assert_gives(gemma, source, rename=backwards(rename))
    assert_gives({"q": {"w": heads}}, {"q": {"kernel": heads.swapaxes(0, 1)}})
    unnamed = {"proj": {"weight": query}}, {"proj": {"kernel": heads}}
    with pytest.raises(MismatchError, match="Say 'heads_first'"):
        transfer(*unnamed)
    assert_gives(*unnamed, layouts={"proj": "heads_first"})


def test_a_number_also_picks_from_arrays_that_are_packed_in_one():
    key, value = random(6, 4), random(6, 4)
    packed = {"attn": {"kv_einsum": {"w": np.stack([x.reshape(2, 3, 4).mT for x in (key, value)])}}}
    separate = {"attn": {"k_proj": {"weight": key}, "v_proj": {"weight": value}}}
    rename = {"**.kv_einsum.0": "**.k_proj", "**.kv_einsum.1": "**.v_proj"}
    assert_gives(packed, separate, rename=rename)
    assert_gives(separate, packed, rename=backwards(rename))


def test_shrink():
    table, head = random(9, 3), random(7, 3)
    source = {"embed.weight": table, "head.weight": head, "head.bias": head[:, 0]}
    expected = {
        "embed": {"embedding": table[:4]},
        "head": {"kernel": head[:2].T, "bias": head[:2, 0]},
    }
    report = assert_gives(source, expected, shrink="embed, head")
    assert report.shrunk == ("embed.weight", "head.bias", "head.weight")
    layers = [block() for _ in range(4)]
    assert_gives({"layers": stack(layers)}, {"layers": stack(layers[:2])}, shrink="layers")
    with pytest.raises(MismatchError, match="name it in grow= or convert=;"):
        transfer(expected, source, shrink="embed, head")


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_shapes_grow_with_rows_at_the_mean(dtype):
    table = (3 + random(600, 3)).astype(dtype)
    shapes = {
        "embed": {"embedding": jax.ShapeDtypeStruct((602, 3), dtype)},
        "head": {"kernel": jax.ShapeDtypeStruct((3, 602), dtype)},
    }
    result, report = transfer({"embed.weight": table, "head.weight": table}, shapes, grow="**")
    mean = table.astype(np.float64).mean(0).astype(dtype)
    np.testing.assert_array_equal(result["embed"]["embedding"], [*table, mean, mean])
    np.testing.assert_array_equal(result["head"]["kernel"].T, [*table, mean, mean])
    assert report.actions["embed.weight"] == ("grown", "new rows at the mean")


@pytest.mark.parametrize("prefix", [0, 1, 5])
def test_resize_keeps_the_prefix_and_the_grids_rows_and_columns(prefix):
    """The expected values are the cubic's, worked out by hand for a doubling."""
    line = np.array([0, 0, 1, 0, 0], np.float32)
    doubled = np.array([0, -9, -27, 67, 225, 225, 67, -27, -9, 0], np.float32) / 256
    tokens = random(prefix, 2)

    def table(line):
        grid = np.stack(np.meshgrid(line, line), -1)
        return {"pos_embed": np.concatenate([tokens, grid.reshape(-1, 2)])[None]}, {"pos": grid}

    for source, expected in zip(table(line), table(doubled), strict=True):
        with pytest.raises(MismatchError, match="name it in resize= or convert=; to discard"):
            transfer(source, expected)
        assert len(assert_gives(source, expected, resize="pos*").resized) == 1


def test_resize_takes_nothing_but_square_grids():
    with pytest.raises(MismatchError, match=r"not two square grids.* grow= or convert="):
        transfer({"pos": random(512, 2)}, {"pos": random(1024, 2)}, resize="pos")


def test_convert_gets_its_sources_in_the_order_of_rename():
    a, b = random(4), random(4)
    source = {"cell": {"bias_hh": b, "bias_ih": a, "bias": random(4)}}
    rename = {"**.bias_ih": "**.bias", "**.bias_hh": "**.bias"}
    with pytest.raises(SpecError, match=r"sends both.*convert="):
        transfer(source, {"cell": {"bias": a}}, rename=rename)
    report = assert_gives(
        source, {"cell": {"bias": a - b}}, rename=rename, convert={"**": np.subtract}
    )
    assert (report.converted, report.unused) == (("cell.bias",), ("cell.bias",))
    assert report.sources["cell.bias"] == ("cell.bias_ih", "cell.bias_hh")


def test_convert_works_on_each_listed_layer_and_leaves_the_source_alone():
    def double_in_place(array):
        array *= 2
        return array

    layers = [block() for _ in range(4)]
    expected = stack(layers)
    expected["up"]["kernel"][1:] *= 2
    for _ in range(2):
        convert = {"layers[1:].up.kernel": double_in_place}
        assert_gives({"layers": layers}, {"layers": expected}, convert=convert)


def test_convert_makes_floats_of_integers_and_says_where_it_fails():
    source = {"fc": {"weight": np.int8([[1, 2], [3, 4]]), "weight_scale": np.float32([2, 3])}}
    target = {"fc": {"kernel": np.float32([[2, 9], [4, 12]])}}
    rename = {"fc.weight": "fc.weight", "fc.weight_scale": "fc.weight"}
    assert_gives(source, target, rename=rename, convert={"fc": lambda w, scale: w.T * scale})
    with pytest.raises(TypeError, match=r"for 'fc.weight', which was given int8\[2, 2\] and"):
        transfer(source, target, rename=rename, convert={"fc": lambda w: w})


def test_the_report_says_what_was_done_to_each_array():
    fused, separate = attention()
    source = {"layers": [fused, fused], "embed": {"weight": random(5, 4)}}
    target = {"layers": stack([separate] * 2), "embed": {"embedding": jnp.ones((3, 4), "bfloat16")}}
    report = transfer(source, target, rename=QKV, shrink="embed", reset="layers[0].key")[1]
    assert str(report) == (
        "6 copied, 0 grown, 1 shrunk, 2 reset, 0 unused\n"
        "copied, split, stacked:\n  layers.query.bias, layers.value.bias\n"
        "copied, split, stacked, partly reset:\n  layers.key.bias\n"
        "copied, split, stacked, transposed:\n  layers.query.weight, layers.value.weight\n"
        "copied, split, stacked, transposed, partly reset:\n  layers.key.weight\n"
        "shrunk, cast to bfloat16:\n  embed.weight\n"
        "reset:\n  layers.key.bias, layers.key.weight"
    )
    assert report.sources["layers.key.weight"] == ("layers.1.qkv.weight[4:8]",)
    assert str(pickle.loads(pickle.dumps(report))) == str(report)
    assert str(TransferReport(("a",), (), (), ())).endswith("copied:\n  a")


def test_adapters_are_not_left_behind_in_silence():
    rngs = nnx.Rngs(0)
    plain = nnx.Dict(fc=nnx.Linear(3, 5, rngs=rngs))
    with pytest.warns(SpecWarning, match=r"adapters.*\n  fc.lora.lora_a, fc.lora.lora_b"):
        transfer(nnx.Dict(fc=nnx.LoRALinear(3, 5, lora_rank=2, rngs=rngs)), plain)
    with pytest.warns(SpecWarning, match=r"adapters.*\n  fc.delta.a, fc.delta.b"):
        transfer({"fc": dense() | {"delta": {"a": random(3, 2), "b": random(2, 5)}}}, plain)
    assert transfer({"fc": dense(), "flora": dense()}, plain)[1].unused


@pytest.mark.parametrize("axes", [(), ("x",), (None, "x"), (None, None, "x")])
@pytest.mark.parametrize("explicit", [False, True])
def test_a_sharded_stack_is_read_and_filled_by_layer(axes, explicit):
    kinds = jax.sharding.AxisType
    mesh = Mesh(
        np.array(jax.devices("cpu")[:2]),
        "x",
        axis_types=(kinds.Explicit if explicit else kinds.Auto,),
    )
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    listed = {"layers": [{"kernel": random(2, 6)} for _ in range(4)]}
    shapes = {"layers": {"kernel": jax.ShapeDtypeStruct((4, 2, 6), "float32", sharding=sharding)}}
    with jax.set_mesh(mesh):
        result = transfer(listed, shapes)[0]
        assert_gives(result, listed)
    assert result["layers"]["kernel"].sharding == sharding
    np.testing.assert_array_equal(result["layers"]["kernel"], stack(listed["layers"])["kernel"])


def test_a_stack_of_modules_runs_as_its_layers_do(tmp_path):
    layers = [eqx.nn.Linear(3, 3, key=jax.random.key(i)) for i in range(3)]
    arrays = {
        f"layers.{i}.{n}": getattr(x, n) for i, x in enumerate(layers) for n in ("weight", "bias")
    }
    save_file(jax.tree.map(np.asarray, arrays), tmp_path / "model.safetensors")
    shapes = jax.eval_shape(lambda: {"layers": stack([dense(3, 3)] * 3)})
    loaded, x = transfer(tmp_path, shapes)[0]["layers"], random(3)
    assert not loaded["kernel"].committed
    np.testing.assert_allclose(
        x @ loaded["kernel"] + loaded["bias"], [f(x) for f in layers], atol=1e-6
    )


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_load_shows_a_bar_on_a_terminal(monkeypatch, is_terminal):
    stream = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr(sys, "stderr", stream)
    transfer(dense(), dense())
    assert not stream.getvalue()
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    transfer(dense(), dense())
    assert ("loading" in stream.getvalue()) == is_terminal
