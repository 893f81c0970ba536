"""The decoding loop. It knows only ids, and takes its randomness as an argument."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from rewardcli.errors import ModelError
from rewardcli.generation.draw import Sampling, draw
from rewardcli.generation.plan import Integers, Keys, crossovers, uniforms
from rewardcli.models.decoders.base import Decoder, Rows
from rewardcli.tokenization.base import Ids

# Not cuDNN, which torch prefers on recent GPUs: it builds a plan for each shape, and every step
# here has a new one.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sample_blocks(
    decoder: Decoder,
    blocks: Ids,
    keys: Keys,
    sampling: Sampling,
    rows_per_batch: int,
    on_tokens: Callable[[int], None] = lambda count: None,
) -> Integers:
    """[blocks, N] and a key for each sample -> [samples, N], a block's samples together."""
    block_of_row = np.arange(len(keys)) // (len(keys) // len(blocks))
    parts = []
    try:
        for rows in np.array_split(np.arange(len(keys)), -(-len(keys) // rows_per_batch)):
            used, block = np.unique(block_of_row[rows], return_inverse=True)
            parts.append(_sample(decoder, blocks[used], block, keys[rows], sampling, on_tokens))
    except (MemoryError, RuntimeError) as error:
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_memory or "out of memory" in str(error) or "can't allocate" in str(error)):
            raise
        raise ModelError(
            f"The {decoder.device.type} device ran out of memory with {len(rows):,} rows at once.",
            "Lower --memory, for example to 1GB. Finished work is kept.",
        ) from error
    return np.concatenate(parts)


@torch.inference_mode()
@sdpa_kernel(_ATTENTION)
def _sample(
    decoder: Decoder,
    blocks: Ids,
    block: Integers,
    keys: Keys,
    sampling: Sampling,
    on_tokens: Callable[[int], None],
) -> Integers:
    device, length = decoder.device, blocks.shape[1]
    crossover = crossovers(keys, length)
    order = np.argsort(crossover, kind="stable")
    rows = Rows(block[order], crossover[order] - 1)
    live_at = np.searchsorted(rows.start, np.arange(length), side="right").tolist()

    # Position-major, so that the live rows of a position are contiguous.
    ids = torch.from_numpy(blocks[rows.block].T.astype(np.int64, order="C")).to(device)
    exact = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
    numbers = torch.from_numpy(uniforms(keys[order], np.arange(length))).to(exact).to(device)
    is_sound = torch.ones((), dtype=torch.bool, device=device)

    decoder.prefill(torch.from_numpy(blocks.astype(np.int64)).to(device), rows)
    for position in range(int(rows.start[0]), length - 1):
        live = live_at[position]
        logits = decoder.step(ids[position, :live], position)
        ids[position + 1, :live], sound = draw(logits, numbers[position + 1, :live], sampling)
        is_sound &= sound
        on_tokens(live)

    if not is_sound:
        raise ModelError(
            "The model's logits hold NaN or infinity, so nothing was kept from this batch.",
            "Check its weights. In half precision, try --precision float32.",
        )
    samples: Integers = ids.cpu().numpy().T[np.argsort(order)]
    return samples
