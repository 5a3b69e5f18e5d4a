"""Weights in 4 bits, by transformers and bitsandbytes."""

import torch
import transformers

from samestep.trainer.models import nf4


def in_4_bits(double=True, **more):
    """Arguments for `from_pretrained`."""
    nf4.library()  # a plain import would ask the hub for a kernel, on some processors
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": double} | more
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32, **settings)
    return {"quantization_config": quantisation, "device_map": {"": "cpu"}}


def rounded(matrix):
    bnb = nf4.library()
    packed = bnb.quantize_4bit(matrix.contiguous(), blocksize=64, compress_statistics=True, quant_type="nf4")
    return bnb.dequantize_4bit(*packed).view(matrix.shape)
