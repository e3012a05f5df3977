"""ResNet-18 in Haiku, Flax linen, Flax NNX and Equinox, with the layers and names of timm's.

    params, apply = resnet.build("linen", classes=10)
    logits, params = apply(params, images, train=False)

Images are (batch, height, width, 3). With `train=True`, BatchNorm uses the batch's statistics and
the returned `params` hold the advanced running ones.
"""

import importlib

FRAMEWORKS = ("haiku", "linen", "nnx", "equinox")
CHECKPOINT = "timm/resnet18.a1_in1k"


def build(framework, classes=1000, seed=0):
    """A randomly initialised model with its statistics, and the function that runs it."""
    return importlib.import_module(f"resnet.in_{framework}").build(classes, seed)


def download():
    """The path of the ImageNet weights (47 MB), fetched from the Hugging Face hub once."""
    from huggingface_hub import hf_hub_download

    return hf_hub_download(CHECKPOINT, "model.safetensors")
