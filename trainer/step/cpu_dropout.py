"""Dropout on the CPU, where PyTorch draws its masks slowly.

It gains only a few percent, but stored runs depend on its masks to resume to the weights that they would have reached.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake

from samestep.trainer.step.cpu_attention import fast_bits

_BLOCK = 2**16  # random numbers at a time, so that they stay in the cache


class QuickDropout(nn.Dropout):
    def forward(self, states: Tensor) -> Tensor:
        is_drawn = self.training and 0 < self.p < 1 and states.is_cpu and states.dtype == torch.float32
        if not is_drawn or torch.compiler.is_compiling() or is_fake(states):
            return super().forward(states)
        bits, factors = fast_bits(), torch.empty(states.shape)
        for block in (each.numpy() for each in factors.view(-1).split(_BLOCK)):
            drawn = bits.random_raw((len(block) + 1) // 2).view(np.uint32)[: len(block)]
            np.multiply(drawn >= round(self.p * 2**32), np.float32(1 / (1 - self.p)), out=block)
        return states * factors
