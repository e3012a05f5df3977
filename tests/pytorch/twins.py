"""JAX twins of models from transformers, and what the tests of converting and exporting share."""

import functools
import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

TOKENS = np.array([[5, 31, 2, 17, 9, 23, 11, 38]], np.int32)


def download(name):
    files = ["config.json", "generation_config.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=files))


def load(folder):
    """The language model in `folder` in float32, which must have just the arrays that it needs."""
    module, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values()), info
    return module


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def randomized(module):
    """No two arrays are alike, as fresh norms and biases are, so that a mix-up shows."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                tensor.normal_(0, 0.3, generator=generator)
                tensor += "norm" in name and name.endswith("weight")
    return module.eval()


def logits_of(module):
    with torch.no_grad():
        return module(torch.tensor(TOKENS).long()).logits.numpy()


def assert_close(ours, theirs, tolerance):
    theirs = theirs.detach().numpy() if isinstance(theirs, torch.Tensor) else theirs
    assert ours.shape == theirs.shape
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    for name, a in first.items():
        b = second[name]
        assert (a.dtype, a.shape) == (b.dtype, b.shape), name
        assert torch.equal(*(x.reshape(-1).view(torch.uint8) for x in (a, b))), name


def assert_same_checkpoints(first, second):
    """The two folders have the same files, and each shard has the same tensors."""
    names = sorted(file.name for file in first.iterdir())
    assert names == sorted(file.name for file in second.iterdir())
    for name in names:
        if name.endswith(".safetensors"):
            assert_same_bits(load_file(first / name), load_file(second / name))
        elif name.endswith(".index.json"):
            assert json.loads((first / name).read_text()) == json.loads((second / name).read_text())
        else:
            assert (first / name).read_bytes() == (second / name).read_bytes(), name


class Block(nn.Module):
    heads: int
    hidden: int
    epsilon: float
    approximate: bool

    @nn.compact
    def __call__(self, x, mask=None):
        attention = nn.MultiHeadDotProductAttention(self.heads, name="attn")
        x += attention(nn.LayerNorm(self.epsilon, name="ln_1")(x), mask=mask)
        hidden = nn.Dense(self.hidden, name="up")(nn.LayerNorm(self.epsilon, name="ln_2")(x))
        return x + nn.Dense(x.shape[-1], name="down")(nn.gelu(hidden, self.approximate))


def gpt2(config):
    """The shapes of a linen GPT-2, whose attention has an axis for heads, and its `apply`."""
    width, epsilon = config.n_embd, config.layer_norm_epsilon

    class GPT2(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            table = nn.Embed(config.vocab_size, width, name="wte")
            positions = nn.Embed(config.n_positions, width, name="wpe")
            x = table(tokens) + positions(jnp.arange(tokens.shape[1]))
            for i in range(config.n_layer):
                block = Block(config.n_head, 4 * width, epsilon, approximate=True, name=f"h_{i}")
                x = block(x, nn.make_causal_mask(tokens))
            return table.attend(nn.LayerNorm(epsilon, name="ln_f")(x))

    return jax.eval_shape(GPT2().init, jax.random.key(0), TOKENS), jax.jit(GPT2().apply)


def gpt2_rename(width):
    return {
        f"**.c_attn[:{width}]": "**.query",
        f"**.c_attn[{width}:{2 * width}]": "**.key",
        f"**.c_attn[{2 * width}:]": "**.value",
        "**.attn.c_proj": "**.attn.out",
        "**.mlp.c_fc": "**.up",
        "**.mlp.c_proj": "**.down",
    }


DECODER = {
    "model.embed_tokens": "embed",
    "model.layers.*.input_layernorm": "blocks.*.norm1",
    "model.layers.*.self_attn.*_proj": "blocks.*.attn.*",
    "model.layers.*.post_attention_layernorm": "blocks.*.norm2",
    "model.norm": "norm",
}
LLAMA = DECODER | {"model.layers.*.mlp.*_proj": "blocks.*.mlp.*"}
HEAD = {"lm_head": "head"}


def mixtral_rename(form, hidden):
    """transformers fuses the experts in a module, and lists them in its files."""
    if form == "module":
        inside = {
            "mlp.gate": "router",
            f"mlp.experts.gate_up_proj[:{hidden}]": "experts.gate.weight",
            f"mlp.experts.gate_up_proj[{hidden}:]": "experts.up.weight",
            "mlp.experts.down_proj": "experts.down.weight",
        }
    else:
        inside = {
            "block_sparse_moe.gate": "router",
            "block_sparse_moe.experts.*.w1": "experts.*.gate",
            "block_sparse_moe.experts.*.w3": "experts.*.up",
            "block_sparse_moe.experts.*.w2": "experts.*.down",
        }
    moe = {f"model.layers.*.{old}": f"blocks.*.mlp.{new}" for old, new in inside.items()}
    return DECODER | HEAD | moe


def decoder_shapes(config, dtype=jnp.float32, stacked=True, depth=None):
    """A Llama or a Mixtral in plain dicts. Kernels are (layers, experts, in, out) at the most."""
    depth = depth or config.num_hidden_layers
    width, hidden = config.hidden_size, config.intermediate_size
    kv = width // config.num_attention_heads * config.num_key_value_heads

    def array(*shape):
        return jax.ShapeDtypeStruct(shape, dtype)

    def kernels(*axes, **shapes):
        return {name: {"kernel": array(*axes, *shape)} for name, shape in shapes.items()}

    def block(*layers):
        square, narrow = (width, width), (width, kv)
        mlp = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        if experts := getattr(config, "num_local_experts", None):
            mlp = {"experts": kernels(*layers, experts, **mlp)}
            mlp |= kernels(*layers, router=(width, experts))
        else:
            mlp = kernels(*layers, **mlp)
        norms = {name: {"scale": array(*layers, width)} for name in ("norm1", "norm2")}
        attention = kernels(*layers, q=square, k=narrow, v=narrow, o=square)
        return {"attn": attention, "mlp": mlp, **norms}

    params = {
        "embed": {"embedding": array(config.vocab_size, width)},
        "blocks": block(depth) if stacked else [block() for _ in range(depth)],
        "norm": {"scale": array(width)},
    }
    if not config.tie_word_embeddings:
        params |= kernels(head=(width, config.vocab_size))
    return params


def decoder(config):
    """The logits of `TOKENS`, in float32 whatever the weights are stored in."""
    return jax.jit(functools.partial(_decoder_logits, config, TOKENS))


def _decoder_logits(config, tokens, params):
    head_width = config.hidden_size // config.num_attention_heads
    speeds = config.rope_parameters["rope_theta"] ** -(np.arange(0, head_width, 2) / head_width)
    angles = np.arange(tokens.shape[1])[:, None, None] * speeds
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def norm(layer, x):
        mean_square = (x**2).mean(-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + config.rms_norm_eps) * layer["scale"]

    def rotate(x):
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def attend(layer, x):
        q, k, v = ((x @ layer[n]["kernel"]).reshape(*x.shape[:2], -1, head_width) for n in "qkv")
        mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return mixed.reshape(x.shape) @ layer["o"]["kernel"]

    def mlp(layer, x):
        hidden = jax.nn.silu(x @ layer["gate"]["kernel"]) * (x @ layer["up"]["kernel"])
        return hidden @ layer["down"]["kernel"]

    def mixture(layer, x):
        scores, chosen = jax.lax.top_k(x @ layer["router"]["kernel"], config.num_experts_per_tok)
        outputs = jax.vmap(mlp, (0, None), 2)(layer["experts"], x)
        picked = jnp.take_along_axis(outputs, chosen[..., None], 2)
        return (picked * jax.nn.softmax(scores)[..., None]).sum(2)

    def block(x, layer):
        x += attend(layer["attn"], norm(layer["norm1"], x))
        feed = mixture if "experts" in layer["mlp"] else mlp
        return x + feed(layer["mlp"], norm(layer["norm2"], x)), None

    table = params["embed"]["embedding"]
    x = table[tokens].astype(jnp.float32)
    if isinstance(params["blocks"], list):
        for layer in params["blocks"]:
            x, _ = block(x, layer)
    else:
        x, _ = jax.lax.scan(block, x, params["blocks"])
    return norm(params["norm"], x) @ (params["head"]["kernel"] if "head" in params else table.T)


def small(kind, **settings):
    """A language model of transformers with random weights."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 40}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    return randomized(transformers.AutoModelForCausalLM.from_config(config))
