"""The network behind the `conv` tokenizer. The only part of this package that imports torch."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rewardcli.progress import Progress
from rewardcli.tokenization.signal.features import Floats

_BATCH = 64
_FRAME = 16  # samples for each step of the last layer: the product of the strides
_LEARNING_RATE = 2e-3


class Encoder(nn.Module):
    def __init__(self, hidden_dim: int, out_dim: int, length: int) -> None:
        super().__init__()
        self.hidden_dim, self.out_dim, self.length = hidden_dim, out_dim, length
        self.layers = nn.Sequential(
            nn.Conv1d(1, hidden_dim, 8, stride=4),
            nn.GELU(),
            nn.Conv1d(hidden_dim, hidden_dim, 4, stride=4),
            nn.GELU(),
            nn.Conv1d(hidden_dim, out_dim, 1),
        )

    def resampled(self, patches: Floats) -> Tensor:
        """(n, samples) -> (n, length), low-passed first where that shortens them."""
        rows = torch.tensor(patches, dtype=torch.float32)[:, None, None]
        return F.interpolate(rows, (1, self.length), mode="bilinear", antialias=True)[:, 0, 0]

    def forward(self, rows: Tensor) -> Tensor:
        padded = F.pad(rows[:, None], (2, 2 + -self.length % _FRAME), mode="replicate")
        frames: Tensor = self.layers(padded)  # (n, out_dim, frames)
        return frames.mean(2)

    @torch.inference_mode()
    def features(self, patches: Floats) -> Floats:
        """(n, samples) -> (n, out_dim)."""
        batches = torch.split(self.resampled(patches), _BATCH)
        return torch.cat([self(rows) for rows in batches]).numpy()


@contextmanager
def _seeded() -> Iterator[None]:
    """The same draws every time, leaving the caller's random state as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def make_encoder(*sizes: int, weights: Mapping[str, Floats]) -> Encoder:
    """With no `weights`, an untrained one."""
    with _seeded():
        encoder = Encoder(*sizes)
    if weights:
        encoder.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    return encoder


def train(
    encoder: Encoder, channels: Iterable[Floats], steps: int, progress: Progress
) -> tuple[float, float]:
    """Teach `encoder` features from which a patch can be redrawn; the error before and after."""
    rows = torch.cat([encoder.resampled(patches) for patches in channels])
    with _seeded(), torch.enable_grad():
        network = nn.Sequential(
            encoder,
            nn.Linear(encoder.out_dim, encoder.hidden_dim),
            nn.GELU(),
            nn.Linear(encoder.hidden_dim, encoder.length),
        )
        shown = rows[torch.randperm(len(rows))[: 8 * _BATCH]]
        before = F.mse_loss(network(shown), shown).item()
        optimizer = torch.optim.AdamW(network.parameters())
        for step in range(steps):
            # Up over the first fifth, then down to zero.
            rate = min(5 * (step + 1) / steps, 1.25 * (steps - step) / steps, 1)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * rate
            batch = rows[torch.randint(len(rows), (_BATCH,))]
            optimizer.zero_grad()
            torch.autograd.backward(F.mse_loss(network(batch), batch))
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)  # a spike must not undo the rest
            optimizer.step()
            progress("Training the encoder", step + 1, steps, "steps")
        return before, F.mse_loss(network(shown), shown).item()
