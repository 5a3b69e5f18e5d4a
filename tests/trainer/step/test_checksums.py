import pytest
import torch

from samestep.trainer.step.module_state import checksums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("shape", [(4,), (7, 3), (300, 129), (4, 4093), (64, 1024)])
def test_values_that_only_change_places_change_the_checksum(dtype, shape):
    weight = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 250).to(dtype)
    swapped = weight.clone()
    swapped.view(-1)[[0, -1]] = weight.view(-1)[[-1, 0]]
    others = {"rows": weight.flip(0), "columns": weight.roll(2, -1), "two values": swapped}
    sums = checksums({"weight": weight, "copy": weight.clone(), "empty": weight[:0]} | others)
    assert [name for name, value in sums.items() if value == sums["weight"]] == ["weight", "copy"]
