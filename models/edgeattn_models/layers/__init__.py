"""The layers that families are made of.

A layer is a frozen description, read from the config alone, whose `build` adds it to a graph in the form that
onnxruntime-genai's builder writes. Describing a model needs neither its weights nor the onnx package.
"""

from edgeattn_models.layers.attention import SelfAttention
from edgeattn_models.layers.convolution import CausalConv
from edgeattn_models.layers.mlp import FusedMLP, GatedMLP, activate
from edgeattn_models.layers.norm import RMSNorm
from edgeattn_models.layers.transformer import Residual, Transformer, post_norm_layer, pre_norm_layer

__all__ = [
    "CausalConv",
    "FusedMLP",
    "GatedMLP",
    "RMSNorm",
    "Residual",
    "SelfAttention",
    "Transformer",
    "activate",
    "post_norm_layer",
    "pre_norm_layer",
]
