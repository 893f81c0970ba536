"""Builds a `tokenizers` tokenizer from `vocab.json` and `merges.txt`, as transformers would.

The two files do not say how text is split before merging. GPT-2's way is taken only where the
folder's other files and the vocabulary itself agree with it. transformers is not called, since
it adds its default markers to a vocabulary that lacks them, and the model has no rows for those.
Its tokenizers also import torch.
"""

from pathlib import Path
from typing import Any

from rewardcli import hub
from rewardcli.errors import TokenizationError, first_line, require
from rewardcli.files import read_json_object, read_small
from rewardcli.tokenization import gpt2

CONVERT = (
    "Save it with transformers, AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER), "
    "which writes a tokenizer.json."
)

# transformers' tokenizer classes and model types that split text as GPT-2 does.
_CLASSES = {"GPT2", "GPTNeoX", "CodeGen", "Roberta", "Bart", "Longformer", "LED"}
_MODEL_TYPES = {"gpt2", "gpt_neo", "gpt_neox", "gptj", "opt", "codegen", "phi", "roberta", "bart"}
_ROLES = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "cls_token",
    "mask_token",
)
_ROBERTA_SPECIAL = ("<s>", "</s>", "<unk>", "<pad>", "<mask>")


def files(source: str) -> tuple[Path, Path] | None:
    vocab, merges = (hub.fetch(source, n, optional=True) for n in ("vocab.json", "merges.txt"))
    return (vocab, merges) if vocab and merges else None


def objection(source: str) -> str | None:
    """Why the two files cannot be read in GPT-2's way, or None if they can."""
    named = hub.settings_of(source, "tokenizer_config.json").get("tokenizer_class")
    model_type = hub.settings_of(source, "config.json").get("model_type")
    if named and str(named).removesuffix("Fast").removesuffix("Tokenizer") not in _CLASSES:
        return f"they belong to {named!s:.60}, which splits text in its own way"
    # The class is not enough: SmolLM2 names GPT-2's, yet splits digits in its tokenizer.json.
    if model_type and str(model_type) not in _MODEL_TYPES:
        return f"they belong to a {model_type!s:.60} model, which may split text in its own way"
    tokens = hub.settings_of(source, "vocab.json")
    has_suffixes = sum(token.endswith(("</w>", "@@")) for token in tokens) > len(tokens) / 10
    if has_suffixes or gpt2.spell(b" ") not in tokens:
        return "they are not a byte-level vocabulary"
    return None


def as_json(source: str) -> str | None:
    """The content of an equivalent tokenizer.json. None if `source` lacks the two files."""
    if (found := files(source)) is None:
        return None
    if reason := objection(source):
        raise TokenizationError(
            f"The vocab.json and merges.txt of {source} cannot be used alone: {reason}.", CONVERT
        )
    library = require("tokenizers", "hf", "A vocab.json with merges.txt")
    config = hub.settings_of(source, "special_tokens_map.json")
    config |= hub.settings_of(source, "tokenizer_config.json")
    vocabulary, merges = read_json_object(found[0], TokenizationError), read_small(found[1])
    try:
        added = _added_tokens(source, config, vocabulary)
        lines = merges.decode("utf-8-sig").splitlines()
        pairs = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
        ids = vocabulary | {token["content"]: i for i, token in added.items()}
        tokenizer = library.Tokenizer(library.models.BPE(ids, pairs))
        tokenizer.add_tokens([library.AddedToken(**added[i]) for i in sorted(added)])
    except Exception as error:  # the library raises plain Exception
        raise TokenizationError(
            f"The vocab.json and merges.txt of {source} do not load: {first_line(error)}"
        ) from error
    prefix_space = bool(config.get("add_prefix_space"))
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = library.decoders.ByteLevel()
    return str(tokenizer.to_str())


def _added_tokens(
    source: str, config: dict[str, Any], vocabulary: dict[str, int]
) -> dict[int, dict[str, Any]]:
    """The arguments of `AddedToken` for each id that is matched before merging."""
    listed = hub.settings_of(source, "added_tokens.json")
    named = [*map(config.get, _ROLES), *(config.get("additional_special_tokens") or ())]
    defaults = _ROBERTA_SPECIAL if "</s>" in vocabulary else ("<|endoftext|>",)
    special = {t["content"] if isinstance(t, dict) else t for t in (*named, *defaults)}
    added = {
        i: {"content": token, "special": token in special}
        for token, i in (vocabulary | listed).items()
        if token in special or token in listed
    }
    return added | {int(i): token for i, token in config.get("added_tokens_decoder", {}).items()}
