from functools import partial

import pytest

from support.ranks import first_then_long
from support.scripts import as_torchrun_worker, assert_exported, before_and_after, run_script

BEFORE, AFTER = before_and_after("own-loop.md")


def device_of_model():
    return run_script(AFTER)["loop"].device.type


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "memory", "precision"),
    first_then_long(
        [(2, "{shard: full}", "fp16"), (2, "{}", "fp32"), (1, "{offload: true}", "fp32"), (1, "{}", "bf16")]
    ),
)
def test_the_manuals_loop_ends_as_the_original_on_the_cpu(gpus, ranks, memory, precision):
    overrides = ["device=cuda", f"memory={memory}", f"precision={precision}", "batch.micro=5"]
    assert "cpu" not in gpus.run(ranks, partial(as_torchrun_worker, device_of_model, overrides))
    # Weights are of the order of 0.1, and move by as much.
    assert_exported("runs/mine", run_script(BEFORE)["model"], {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}[precision])
