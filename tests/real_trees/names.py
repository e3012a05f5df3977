"""By hand, each layer's path to a name that all the models of one architecture share.

`#` stands for the number of a stack's layer, and `qkv` for query, key and value in that order.
"""

import functools
import re

TORCH = {r"layer(\d)\.(?:blocks\.)?(\d)": lambda m: f"B{2 * int(m[1]) + int(m[2]) - 2}"}
NAMES = {
    "resnet18_torch": {**TORCH, "downsample.0": "skip_conv", "downsample.1": "skip_bn"},
    "resnet18_equinox": {**TORCH, r"downsample\.": "skip_", r"^bn\.": "bn1."},
    "resnet18_haiku": {
        r"^res_net18\.": "",
        r"block_group_(\d)\.block_(\d)": lambda m: f"B{2 * int(m[1]) + int(m[2])}",
        "batchnorm": "bn",
        r"(conv|bn)_(\d)": lambda m: f"{m[1]}{int(m[2]) + 1}",
        r"initial_(\w+)": r"\g<1>1",
        "shortcut": "skip",
        "logits": "fc",
    },
    "resnet18_linen": {
        r"BasicBlock_": "B",
        "Conv_2": "skip_conv",
        "BatchNorm_2": "skip_bn",
        r"Conv_(\d)": lambda m: f"conv{int(m[1]) + 1}",
        r"BatchNorm_(\d)": lambda m: f"bn{int(m[1]) + 1}",
        "Dense_0": "fc",
    },
    "vit_torch": {
        r"vit\.layers\.": "B",
        "attention.q_proj": "query",
        "attention.k_proj": "key",
        "attention.v_proj": "value",
        "attention.o_proj": "out",
        r"mlp\.fc1": "up",
        r"mlp\.fc2": "down",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        r"vit\.layernorm": "norm",
        r"vit\.embeddings\.|\.projection": "",
    },
    "vit_linen": {
        r"vit\.encoder\.layer\.": "B",
        r"attention\.attention\.": "",
        r"attention\.output\.dense": "out",
        r"intermediate\.dense": "up",
        r"output\.dense": "down",
        "layernorm_before": "norm1",
        "layernorm_after": "norm2",
        r"vit\.layernorm": "norm",
        r"vit\.embeddings\.|\.projection": "",
    },
    "vit_nnx": {
        r"encoder\.layers\.": "B#.",
        r"attn\.|^encoder\.": "",
        r"mlp\.layers\.0": "up",
        r"mlp\.layers\.3": "down",
        "ln_post": "norm",
    },
    "vit_equinox": {
        r"blocks\.0\.blocks\.": "B",
        r"attn\.proj": "out",
        r"attn\.": "",
        r"mlp\.fc1": "up",
        r"mlp\.fc2": "down",
        r"\.norm\.": ".norm2.",
        "prenorm": "norm1",
        r"global_pos_embed\.weight": "position_embeddings",
        r"patch_embed\.proj": "patch_embeddings",
        "head": "classifier",
    },
}


@functools.cache
def shared_name(name, path):
    for pattern, replacement in NAMES[name].items():
        path = re.sub(pattern, replacement, path)
    return path
