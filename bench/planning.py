"""How long the cut of 8,192 examples over 1,024 ranks takes, and how even it is.

Usage: python bench/planning.py

No cut can beat the lower bound: all tokens unpadded and evenly spread, in one pass on each rank.
"""

import time
from statistics import median

import numpy as np

from samestep.data.cut import Limits, cut
from samestep.data.sources.examples import Examples

EXAMPLES, RANKS = 8192, 1024

if __name__ == "__main__":
    for overhead in (0, 32, 1024):
        times, excesses = [], []
        for seed in range(9):
            lengths = np.random.default_rng(seed).lognormal(4.8, 0.8, EXAMPLES).clip(4, 512).astype(np.int64)
            shapes = np.stack([lengths, 0 * lengths], axis=1)
            examples = Examples(np.arange(EXAMPLES), np.insert(shapes, 1, 1, axis=1))
            began = time.perf_counter()
            shares = cut(examples, RANKS, Limits(65_536, EXAMPLES, overhead))
            times.append(time.perf_counter() - began)
            slowest = max(
                sum(overhead + len(micro) * shapes[micro].max(initial=0) for micro in share) for share in shares
            )
            excesses.append(slowest / (lengths.sum() / RANKS + overhead) - 1)
        print(f"{overhead:4} tokens a pass: {median(times) * 1000:.0f} ms, {median(excesses):.1%} over the lower bound")
