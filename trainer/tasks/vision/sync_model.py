"""A small model that tells whether five frames and their sound belong together."""

import torch
from torch import Tensor, nn

GROUP = 5
AUDIO_FEATURES = 128


class SyncModel(nn.Module):
    """It compares how the picture changes over a group with how the sound does.

    It has no batch norm, which would tie a group's score to the rest of its micro-batch.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.see = nn.Sequential(
            nn.Conv2d(3, width, 5, stride=2, padding=2),
            nn.GELU(),
            nn.Conv2d(width, width, 3, stride=2, padding=1),
            nn.GELU(),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(4 * width, width),
        )
        self.hear = nn.Sequential(nn.Linear(AUDIO_FEATURES, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
        self.judge = nn.Sequential(nn.Linear(3 * width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, frames: Tensor, audio: Tensor) -> Tensor:
        """Rows x 3 x side x side and rows x 128 in, one logit per group out."""
        seen, heard = _changes(self.see(frames)), _changes(self.hear(audio))
        together = torch.cat([seen * heard, seen.square(), heard.square()], dim=-1).mean(dim=1)
        logits: Tensor = self.judge(together)
        return logits[:, 0]


def _changes(rows: Tensor) -> Tensor:
    """Fold rows into groups, and keep what varies within each."""
    groups = rows.float().view(-1, GROUP, rows.shape[-1])
    change = groups - groups.mean(dim=1, keepdim=True)
    return change * torch.rsqrt(change.square().mean(dim=(1, 2), keepdim=True) + 1e-4)
