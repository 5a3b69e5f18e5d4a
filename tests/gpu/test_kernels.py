"""A run gives the card what its fast kernels take, and keeps nothing of length x length."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.configs.load import load
from samestep.data.batches import as_collated, to_device
from samestep.trainer.models.token_loss import token_loss, token_targets
from samestep.trainer.run import commands
from samestep.trainer.step import devices
from samestep.trainer.step.precision import autocast
from support.gpu import NEAR
from support.jobs import JOBS
from support.prefixed import error_of_one_step, prefixed
from support.ranks import first_then_long
from support.toy import Speaker

LENGTH = 300  # more than any width of the models


def job_of(task, family, lengths, **changes):
    class Long(JOBS[task]):
        texts = tuple((chr(97 + at) * length, "b") for at, length in enumerate(lengths))

        def configured(self, family):
            config = super().configured(family)
            config.update({"max_position_embeddings": 512} | changes)
            return config

    job = Long(family)
    job.lr = 0.1
    return job


def second_step(config, place):
    """Its products, its attention kernels, and its largest tensor that is square in the length."""
    from standin import attention, card, varlen

    reports, squares = commands.train(config, place), [0]
    next(reports)
    for seen in card.products, attention.calls, varlen.calls, varlen.windows:
        seen.clear()

    def saved(tensor):
        if sum(LENGTH - 20 <= side <= LENGTH + 5 for side in tensor.shape) > 1:
            squares.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(saved, lambda tensor: tensor):
        next(reports)
    reports.close()
    return (
        dict(card.products),
        set(attention.calls) | ({"varlen"} if varlen.calls else set()),
        max(squares),
        varlen.windows,
    )


def seen_in(stand_ins, job, *settings, **env):
    config = load(job.settings(), ["device=cuda", "precision=bf16", "run.steps=3", "data.eval=null", *settings])
    return stand_ins.run(1, second_step, config, **env)[0]


@pytest.mark.parametrize(
    ("family", "setting"),
    first_then_long([("qwen3_moe", "seed=0"), ("mixtral", "model.lora.rank=2"), ("llama", "seed=0")]),
)
def test_no_product_of_a_bf16_run_is_in_fp32(stand_ins, family, setting):
    products = seen_in(stand_ins, job_of("causal_lm", family, [30, 20]), setting)[0]
    assert {name for name, dtype in products if dtype != torch.bfloat16} <= {"bmm"}
    assert products.get(("bmm", torch.float32), 0) <= 1  # the rotary angles, which transformers keeps in fp32
    assert (("grouped_mm", torch.bfloat16) in products) == (family != "llama")
    assert (("addmm into fp32", torch.bfloat16) in products) == (setting == "seed=0")


GROUPED = {"num_key_value_heads": 1}
HYBRID = GROUPED | {"layer_types": ["conv", "full_attention"]}  # which cannot be packed


@pytest.mark.parametrize(
    ("task", "family", "changes", "precision", "old", "kernel"),
    first_then_long(
        [
            ("causal_lm", "lfm2", HYBRID, "fp16", "0", "efficient"),
            ("causal_lm", "lfm2", HYBRID, "bf16", "", "flash"),
            ("causal_lm", "lfm2", HYBRID, "fp32", "", "efficient"),
            ("causal_lm", "llama", GROUPED, "bf16", "", "varlen"),
            ("causal_lm", "llama", GROUPED, "fp16", "0", "efficient"),
            ("causal_lm", "gemma3_text", {"sliding_window": 40}, "bf16", "", "varlen"),
            ("classification", "modernbert", {"local_attention": 40}, "bf16", "", "varlen"),
        ]
    ),
)
def test_a_pass_keeps_nothing_of_length_x_length(stand_ins, task, family, changes, precision, old, kernel):
    job = job_of(task, family, [LENGTH, LENGTH - 9], **changes)
    _, kernels, square, _ = seen_in(stand_ins, job, f"precision={precision}", STANDIN_OLD=old)
    assert (kernels, square) == ({kernel}, 0)


@pytest.mark.long
def test_an_encoder_asks_for_a_window_so_that_torch_stays_with_flash_attention(stand_ins):
    assert seen_in(stand_ins, job_of("classification", "bert", [LENGTH, 200]))[3] == {(LENGTH + 2, LENGTH + 2)}


@pytest.mark.parametrize(
    ("task", "family", "changes", "precision"),
    first_then_long(
        [
            ("causal_lm", "lfm2", HYBRID, "fp32"),
            ("causal_lm", "mistral", GROUPED | {"sliding_window": 2}, "fp16"),
            ("classification", "modernbert", {"local_attention": 2, "initializer_range": 0.2}, "fp16"),
            ("causal_lm", "qwen3_moe", {}, "fp16"),
        ]
    ),
)
def test_the_step_is_still_the_reference(gpus, task, family, changes, precision):
    settings = "device=cuda", f"precision={precision}"
    error = error_of_one_step(prefixed(task, family, **changes), lambda given: gpus.train(load(given, settings)))
    assert error < NEAR.get(precision, 1e-5)


def masks_on_the_host(place):
    moved = to_device({"mask": torch.ones(2, 3, dtype=torch.int64)}, devices.gpu(0))["mask"]
    before = as_collated(moved).tolist()
    moved[0, 1] = 0
    return before, as_collated(moved), as_collated(moved + 1)


def test_a_mask_that_has_changed_on_the_device_is_not_taken_for_the_collated_one(gpus):
    assert gpus.run(1, masks_on_the_host) == [([[1] * 3] * 2, None, None)]


def chunks_and_error(count, place):
    class Counting(TorchDispatchMode):
        chunks = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            Counting.chunks += func is torch.ops.aten.addmm.dtype_out
            return func(*args, **kwargs or {})

    torch.manual_seed(0)
    device, model, ids = devices.gpu(0), Speaker(tied=False), torch.randint(3000, (1, count))
    torch.nn.functional.cross_entropy(model(ids).logits[0], ids[0], reduction="sum").backward()
    expected, model.head.weight.grad = model.head.weight.grad, None
    batch = to_device(({"ids": ids}, token_targets(ids)), device)
    with autocast(device, "bf16"), Counting():
        loss = token_loss(model.to(device), *batch)
    loss.backward()
    return Counting.chunks, float(torch.dist(model.head.weight.grad.cpu(), expected) / expected.norm())


def test_the_output_layers_gradient_is_rewritten_only_a_few_times(gpus):
    ((chunks, error),) = gpus.run(1, chunks_and_error, 4096)
    assert (chunks, error < 0.02) == (8, True)
