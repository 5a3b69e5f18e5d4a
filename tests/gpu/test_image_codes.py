import pytest
import torch

from samestep.trainer.run import commands
from samestep.trainer.step import devices
from support.cases import Greys


class InBatches(Greys):
    calls = []  # noqa: RUF012

    def encode_batch(self, images, device):
        self.calls.append((len(images), device.type != "cpu", devices.allocated_bytes(device)))
        return torch.tensor([self.encode(image) for image in images], device=device).tolist()


def calls(config, place):
    list(commands.train(config, place))
    return InBatches.calls


@pytest.mark.long
def test_images_are_encoded_in_batches_on_the_gpu_before_the_model_is_loaded(gpus, cases):
    config = cases["image_lm"].config("device=cuda", "precision=fp32", f"options.tokenizer={__name__}:InBatches")
    assert gpus.run(1, calls, config) == [[(5, True, 0)]]
