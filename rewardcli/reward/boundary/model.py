"""The default reward model. It weighs each token, then infers where natural text ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from rewardcli.errors import ModelError, first_line
from rewardcli.files import write_atomically
from rewardcli.models.loading import open_model
from rewardcli.progress import Progress, silent
from rewardcli.reward.boundary import ngrams
from rewardcli.reward.boundary.likelihood import FEATURES, Likelihood
from rewardcli.reward.boundary.network import SOURCES, EvidenceNet, Features, chance_natural
from rewardcli.reward.boundary.ngrams import CountTable
from rewardcli.reward.card import BASE_MODEL, Card
from rewardcli.reward.scorer import Array, batches, windows

_BATCH_TOKENS = 1 << 13
_LEAST_CONTEXT = 1024  # tokens before a stretch in which its repeats are looked for


@dataclass(kw_only=True)
class BoundaryModel:
    block_size: int
    tables: list[CountTable]
    common: Array
    """The ids that have an embedding, sorted."""
    net: EvidenceNet
    likelihood: Likelihood | None

    def features(self, rows: Array, levels: Array, progress: Progress = silent) -> Features:
        is_common = np.isin(rows, self.common)
        common = ((np.searchsorted(self.common, rows) + 1) * is_common).astype(np.uint8)
        base = np.zeros((*rows.shape, 0), np.float16)
        if self.likelihood:
            base = self.likelihood(rows, progress)
        parts = (levels, ngrams.repeats(rows, self.block_size), common, base)
        return Features(*map(torch.from_numpy, parts))

    def chances(
        self, texts: Sequence[Array], starts: Sequence[int], progress: Progress = silent
    ) -> list[Array]:
        """Each window of at most a block has a boundary of its own, and sees the text before it."""
        result = []
        for evidence in self._evidence(texts, starts, progress):
            result.append(np.empty(len(evidence)))
            for start, stop in windows(0, len(evidence), self.block_size):
                window = torch.from_numpy(evidence[start:stop])
                result[-1][start:stop] = chance_natural(window).numpy()
        return result

    @torch.no_grad()
    def _evidence(
        self, texts: Sequence[Array], starts: Sequence[int], progress: Progress
    ) -> list[Array]:
        context = max(self.block_size, _LEAST_CONTEXT)
        result, pieces, targets = [], [], []
        for text, first in zip(texts, starts, strict=True):
            result.append(np.zeros((len(text) - first, len(SOURCES)), np.float32))
            for start, stop in windows(first, len(text), 7 * context):  # bounds the memory
                pieces.append(text[max(0, start - context) : stop])
                targets.append(result[-1][start - first : stop - first])
        done, total = 0, sum(map(len, targets))
        for indices, rows in batches(pieces, _BATCH_TOKENS):
            evidence = self.net(self.features(rows, ngrams.look_up(self.tables, rows))).numpy()
            for i, values in zip(indices, evidence, strict=True):
                targets[i][:] = values[: len(pieces[i])][-len(targets[i]) :]
                done += len(targets[i])
            progress("Scoring", done, total, "tokens")
        return result

    def save(self, path: Path) -> None:
        arrays = {f"net.{name}": weight.numpy() for name, weight in self.net.state_dict().items()}
        for order, table in enumerate(self.tables, start=1):
            arrays |= {f"ngrams.{order}.keys": table.keys, f"ngrams.{order}.levels": table.levels}
        write_atomically(path, save(arrays | {"common": self.common}))
        if self.likelihood:
            self.likelihood.save(path.with_name(BASE_MODEL))


def load(weights: Path, card: Card, device: torch.device) -> BoundaryModel:
    likelihood = None
    if card.uses_base_model:
        base = open_model(weights.with_name(BASE_MODEL).absolute())  # else it may be a hub name
        size = card.tokenization.vocab_size if card.tokenization else None
        likelihood = Likelihood(base, size, card.block_size, device)
    try:
        arrays = load_file(weights)
        orders = sum(name.endswith(".keys") for name in arrays)
        tables = [
            CountTable(arrays.pop(f"ngrams.{n}.keys"), arrays.pop(f"ngrams.{n}.levels"))
            for n in range(1, orders + 1)
        ]
        common = arrays.pop("common")
        with torch.random.fork_rng(devices=[]):  # the caller may be in a seeded training run
            net = EvidenceNet(orders, FEATURES if likelihood else 0)
        net.load_state_dict({k.removeprefix("net."): torch.tensor(a) for k, a in arrays.items()})
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise ModelError(
            f"{weights} does not hold this kind of reward model: {first_line(error)}"
        ) from error
    return BoundaryModel(
        block_size=card.block_size, tables=tables, common=common, net=net, likelihood=likelihood
    )
