"""`SPLIT_metadata.txt`: the `key: value` lines of `prepare_reward_data.py` and its loader."""

import re
from dataclasses import dataclass
from pathlib import Path

from rewardcli.errors import DatasetError
from rewardcli.files import read_small
from rewardcli.tokenization.info import TokenizationInfo


@dataclass(frozen=True)
class Metadata:
    samples: int
    block_size: int
    dtype: str
    tokenization: TokenizationInfo | None

    def to_bytes(self) -> bytes:
        lines: dict[str, object] = {
            "num_samples": self.samples,
            "block_size": self.block_size,
            "x_shape": (self.samples, self.block_size),
            "y_shape": (self.samples, 2),
            "x_dtype": self.dtype,
            "y_dtype": "float32",
        }
        if info := self.tokenization:
            # That script's loader reads lines in the locale's encoding, so keep to plain ASCII.
            path = re.sub("[^ -~]", "?", str(info.meta_path))
            lines |= {"tokenization_method": info.method, "vocab_size": info.vocab_size}
            lines["meta_path"] = path
        return "".join(f"{key}: {value}\n" for key, value in lines.items()).encode()


def metadata_name(split: str) -> str:
    return f"{split}_metadata.txt"


def read_metadata(path: Path) -> Metadata:
    # That script wrote in the locale's encoding; only `meta_path` can be other than ASCII.
    text = read_small(path).decode("utf-8-sig", "replace")
    pairs = (line.partition(":") for line in text.splitlines())
    fields = {key.strip().lower(): value.strip() for key, colon, value in pairs if colon}

    def count(key: str) -> int:
        if not re.fullmatch("[0-9]{1,18}", fields.get(key, "")):
            found = f"is {fields[key]!r:.40}, not a count" if key in fields else "is missing"
            raise DatasetError(f"{path}: {key} {found}.")
        return int(fields[key])

    samples, block_size = count("num_samples"), count("block_size")
    for key, shape in (("x_shape", (samples, block_size)), ("y_shape", (samples, 2))):
        numbers = re.findall("[0-9]+", fields.get(key, ""))
        if samples and key in fields and numbers != [str(n) for n in shape]:
            raise DatasetError(f"{path}: {key} is {fields[key]:.40}, but its counts give {shape}.")
    dtype, labels = (
        fields.get("x_dtype", "uint16").lower(),
        fields.get("y_dtype", "float32").lower(),
    )
    if dtype not in ("uint16", "uint32") or labels != "float32":
        raise DatasetError(f"{path}: ids of {dtype:.20} with labels of {labels:.20} are not known.")

    info = None
    if fields.get("tokenization_method", "None") != "None":
        meta_path = fields.get("meta_path", "None")
        method = fields["tokenization_method"].lower()
        info = TokenizationInfo(
            method, count("vocab_size"), None if meta_path == "None" else meta_path
        )
    return Metadata(samples, block_size, dtype, info)
