"""What each command takes: the shared groups, and the fields that are its own.

The command line imports this for --help, so it must not import torch or NumPy. `prepare`'s are in
`prepare/config.py`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, dataclass
from typing import Any

from rewardcli.files import StrPath
from rewardcli.flags import (
    POSITIVE,
    SAMPLES,
    TEXT,
    Check,
    Options,
    Problem,
    flag,
    like,
    switch,
    whole,
)
from rewardcli.options import (
    CorpusOptions,
    DeviceOptions,
    MachineOptions,
    ReadingOptions,
    RecordOptions,
    SamplingOptions,
    ServerOptions,
    TokenizerOptions,
)
from rewardcli.progress import Progress, silent
from rewardcli.reward.recipes import BOUNDARY, NO_MODEL, RECIPES

Given = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""One prompt: text, token ids or chat messages."""

AnswerCheck = str | Callable[[str, str], bool | None] | None
"""A check's name, or a function of an answer and the true one that says whether it is right."""

LEAST_NEW_TOKENS = 8
_MOST = 10**6
_PROMPTS, _STEERING, _TRAINING = "Prompts", "Steering", "Training"
_RECORDINGS, _FILTERING = "Reading recordings", "Filtering and testing"
_A_MODEL = "a checkpoint, a model folder or a Hugging Face Hub name"
_FOUND = "In a nanoGPT checkout, it is found for you."
_NOTHING_TO_CHOOSE = Problem(
    "--reward chooses among random candidates, but greedy sampling makes them all alike.",
    "Use a --temperature above 0, and no --top-k 1.",
)


def model_flag(help: str = f"The base model: {_A_MODEL}.") -> Any:
    return flag(None, "MODEL", help, names=("--model", "--model-path"), as_typed=True)


def data_flag(help: str) -> Any:
    return flag(None, "PATH", f"{help} {_FOUND}", names=("--data", "--data-path"))


def dataset_flag() -> Any:
    return _argument("DATASET", f"The folder of the reward dataset. {_FOUND}")


def output_dir_flag(default: object) -> Any:
    return flag(default, "DIR", "Write the result to this folder.")


def overwrite_flag() -> Any:
    return switch("Replace an existing result.")


def check_flag(effect: str, panel: str | None = None) -> Any:
    """For a field of type AnswerCheck. `dataset.checks.check_of` makes a function of it."""
    help = (
        "Compare each sample's final answer with the corpus's, as a value (math, which needs the "
        f"math extra) or as text (exact). {effect}"
    )
    return flag(None, "WORD", help, panel, among=("math", "exact"))


def _argument(metavar: str, help: str, default: object = None, **more: Any) -> Any:
    return flag(default, metavar, help, is_argument=True, **more)


def _judge(help: str) -> Any:
    return flag(None, "MODEL", help, as_typed=True)


def _tensorboard() -> Any:
    help = "Also log each step to this folder for TensorBoard. It needs the tensorboard extra."
    return flag(None, "DIR", help, _TRAINING)


def _count(default: int | None, help: str, panel: str | None = None, **limits: int) -> Any:
    return flag(default, "N", help, panel, check=whole(**limits))


def _new_tokens(more: str = "") -> Any:
    help = (
        "Continue each prompt by at most this many of the base model's tokens. The default is 64, "
        "or 128 for answers. A short context or a very small validation split lowers it."
    )
    return _count(None, help + more, SAMPLES, least=LEAST_NEW_TOKENS)


@dataclass(frozen=True, kw_only=True)
class Call(Options):
    progress: Progress = silent


@dataclass(frozen=True)
class DetectOptions(TokenizerOptions):
    path: StrPath | None = _argument(
        "PATH", f"The corpus, meta.pkl, tokenizer, model or reward dataset to examine. {_FOUND}"
    )
    _: KW_ONLY
    model: StrPath | None = model_flag()
    verbose: bool = switch("Also show the details of the tokenizer.", names=("--verbose", "-v"))
    dtype: str | None = like(CorpusOptions, "dtype")
    encoding: str = like(ReadingOptions, "encoding")
    text_field: str = like(ReadingOptions, "text_field")
    prompt_field: str | None = like(RecordOptions, "prompt_field")
    answer_field: str | None = like(RecordOptions, "answer_field")

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        pair = RecordOptions(prompt_field=self.prompt_field, answer_field=self.answer_field)
        yield from pair.problems()


@dataclass(frozen=True)
class ValidateBinsOptions(Call, TokenizerOptions):
    paths: StrPath | Sequence[StrPath] | None = _argument(
        "PATH", f"The token files to check, or folders or globs of them. {_FOUND}"
    )
    _: KW_ONLY
    model: StrPath | None = model_flag()
    vocab_size: int | None = _count(None, "Check that every token id is below this number.")
    block_size: int | None = _count(
        None,
        "Check that each split holds a block of this many tokens. The default is the model's "
        "context length.",
        least=2,
    )
    dtype: str | None = like(CorpusOptions, "dtype")


@dataclass(frozen=True)
class InspectOptions(Call, TokenizerOptions):
    dataset: StrPath | None = dataset_flag()
    _: KW_ONLY
    strict: bool = switch("Exit with 1 on warnings too.")
    model: StrPath | None = model_flag("Test that this model drew the samples.")
    show: int = _count(3, "Show this many samples.", SAMPLES, least=0)
    index: int | Sequence[int] | None = flag(
        None, "I", "Show this sample in full. Repeat the flag to show several.", SAMPLES
    )
    split: str = flag(
        "train", "WORD", "Show samples from this split.", SAMPLES, among=("train", "val")
    )
    seed: int = like(SamplingOptions, "seed")
    device: str = like(DeviceOptions, "device")


@dataclass(frozen=True)
class ExportOptions(Call, TokenizerOptions):
    dataset: StrPath | None = dataset_flag()
    output_dir: StrPath = output_dir_flag("data/reward_export")
    _: KW_ONLY
    layout: str = flag(
        "rows",
        "WORD",
        "Write labelled samples (rows), preference pairs, prompts for GRPO, or labelled steps for "
        "a process reward model.",
        among=("rows", "pairs", "prompts", "steps"),
    )
    format: str = flag("jsonl", "WORD", "Write files of this type.", among=("jsonl", "parquet"))
    overwrite: bool = overwrite_flag()
    negatives: str | Sequence[str] = flag(
        ("sampled",),
        "KIND[,KIND]",
        "Choose the negative examples: the model's text (sampled), text from elsewhere in the "
        "corpus (displaced), or the natural text with one number or name changed (edited).",
        SAMPLES,
    )
    check: AnswerCheck = check_flag("A correct sample is not used as a negative.", SAMPLES)
    max_prompt_tokens: int | None = _count(
        None,
        "With --layout prompts, leave out longer prompts, so that a completion fits in the model's "
        "context. The default is half the block size, or no limit for answers and chat.",
        SAMPLES,
    )
    seed: int = like(SamplingOptions, "seed", help="Seed the displaced and edited negatives.")

    @property
    def kinds(self) -> list[str]:
        """Each kind of negative that is asked for, once."""
        given = [self.negatives] if isinstance(self.negatives, str) else self.negatives
        return list(dict.fromkeys(kind.strip().lower() for kind in ",".join(given).split(",")))

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if wrong := [kind for kind in self.kinds if kind not in ("sampled", "displaced", "edited")]:
            fix = "Use any of sampled, displaced and edited, with commas between them."
            yield Problem(f"--negatives cannot be {wrong[0]!r}.", fix)
        elif self.layout == "prompts" and self.kinds != ["sampled"]:
            fix = "Choose another layout, or drop the flag."
            yield Problem("--negatives does not apply to the prompts layout.", fix)
        if self.layout == "steps" and "sampled" in self.kinds and not self.check:
            yield Problem(
                "--layout steps labels a sample by its final answer, and nothing checks that.",
                "Add --check math or --check exact, or leave sampled out of --negatives.",
            )
        if self.layout != "prompts" and self.max_prompt_tokens is not None:
            yield Problem(
                f"--max-prompt-tokens does not apply to the {self.layout} layout.",
                "Add --layout prompts, or drop the flag.",
            )


@dataclass(frozen=True)
class MigrateOptions(Call, TokenizerOptions):
    data_dir: StrPath
    _: KW_ONLY
    dry_run: bool = switch("Show what would change, and write nothing.")
    output_dir: StrPath | None = flag(
        None, "DIR", "Migrate a copy in this folder. With several datasets, each gets a subfolder."
    )
    overwrite: bool = overwrite_flag()


@dataclass(frozen=True)
class TokenizeOptions(Call, ReadingOptions, TokenizerOptions):
    inputs: Sequence[StrPath] = _argument(
        "INPUT",
        "The text files, JSONL files or sensor recordings to read, or folders of them.",
        MISSING,
    )
    _: KW_ONLY
    output_dir: StrPath = output_dir_flag(MISSING)
    train_split: float = like(CorpusOptions, "train_split", panel=None)
    overwrite: bool = overwrite_flag()
    channels: str | None = flag(
        None,
        "A,B,...",
        "Read only these columns. By default, every column but the time is read.",
        _RECORDINGS,
    )
    decimal_mark: str | None = flag(
        None,
        "WORD",
        "Say which decimal mark a table uses, if its numbers could be read either way.",
        _RECORDINGS,
        among=("point", "comma"),
    )
    ignore_time: bool = switch(
        "Treat the rows as evenly spaced in time, even if the time column has gaps.", _RECORDINGS
    )


@dataclass(frozen=True)
class TrainOptions(Call, TokenizerOptions, DeviceOptions):
    datasets: StrPath | Iterable[StrPath] | None = _argument(
        "DATASET",
        f"Folders from `prepare`, for one or more generators, samplers or rounds. {_FOUND}",
    )
    output_dir: StrPath = output_dir_flag("out-reward")
    _: KW_ONLY
    model: StrPath | None = model_flag(
        f"The base model: {_A_MODEL}. By default, it is the one that wrote the first dataset. With "
        f"{NO_MODEL}, the reward is quick, but sees form only."
    )
    judge: StrPath | None = _judge(
        "A language model that knows natural text better than the base model does. It may have "
        "another tokenizer."
    )
    check: AnswerCheck = check_flag("A sample that is right is not a negative.")
    minutes: float | None = flag(
        None,
        "N",
        "Finish in about this time. The language models read only as much text as fits.",
        check=POSITIVE,
    )
    overwrite: bool = overwrite_flag()
    recipe: str = flag(
        BOUNDARY.name,
        "WORD",
        " ".join(recipe.summary for recipe in RECIPES.values()),
        _TRAINING,
        among=tuple(RECIPES),
    )
    epochs: int | None = _count(
        None, "Pass over the training data at most this often. The recipe has a default.", _TRAINING
    )
    max_tokens: int = _count(
        6_000_000, "Read at most this many sample tokens from each split.", _TRAINING
    )
    judge_tokens: int | None = _count(
        None,
        "Let the judge read about this many tokens of each split, at most. The default is 150,000, "
        "or fewer where those are enough.",
        _TRAINING,
    )
    seed: int = like(SamplingOptions, "seed", panel=_TRAINING)
    tensorboard: StrPath | None = _tensorboard()
    precision: str = like(
        MachineOptions,
        "precision",
        help="Run the base model and the judge in this precision. auto is float32, with int16 "
        "products on the CPU where they are harmless. On a GPU, bfloat16 halves their memory.",
    )

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        recipe = RECIPES.get(self.recipe, BOUNDARY)
        if recipe.needs_model and self.model in (None, "", NO_MODEL):
            yield Problem(
                f"--recipe {self.recipe} is trained on a base model, and none is given.",
                "Add --model with the checkpoint that the dataset was sampled from.",
            )
        elif self.judge and not recipe.reads_models:
            yield Problem(
                f"--recipe {self.recipe} cannot use a judge.", "Drop --recipe or --judge."
            )
        elif self.minutes and not recipe.reads_models:
            yield Problem(
                f"--recipe {self.recipe} cannot keep to a time.",
                "Drop --minutes, and lower --max-tokens or --epochs.",
            )

    def idle(self) -> Iterator[str]:
        yield from super().idle()
        if "judge_tokens" in self.changed() and not self.judge:
            yield "--judge-tokens has no effect without --judge."


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(Call, RecordOptions, TokenizerOptions, DeviceOptions):
    calibrate: StrPath | None = flag(
        None,
        "FILE",
        "Take percentiles among these natural texts, in place of the reward's own. They should be "
        "of the same kind as the input, and are read with the same flags.",
        _FILTERING,
    )
    ids: bool = switch("Read lists of token ids, not text.", TEXT)
    chat_template: StrPath | None = like(
        RecordOptions,
        "chat_template",
        help="Format chat with this Jinja template in place of the reward's.",
    )
    precision: str = like(
        MachineOptions,
        "precision",
        help="Run the reward's language models in this precision. auto is float32, unless the "
        "reward was trained in half precision on this type of device.",
    )


@dataclass(frozen=True)
class LoadOptions(ScoringOptions):
    reward_dir: StrPath


@dataclass(frozen=True)
class ScoreOptions(ScoringOptions):
    files: StrPath | Sequence[StrPath] | None = _argument(
        "FILE",
        "Text files, files of records (JSONL, CSV, Parquet and others), or one dataset. By "
        "default, standard input is read.",
    )
    _: KW_ONLY
    reward: StrPath = flag(
        MISSING, "DIR", "A folder from `train`, or a nanoGPT checkpoint with a reward head."
    )
    explain: bool = switch("Colour each text token by token.")
    output: StrPath | None = flag(
        None,
        "FILE",
        "Write the input records here, each with its score added. The file's suffix chooses JSONL, "
        "JSON, CSV, TSV or Parquet.",
    )
    overwrite: bool = overwrite_flag()
    false_positive_rate: float | None = flag(
        None,
        "R",
        "Drop the least natural texts. The threshold is set to drop this share of natural ones.",
        _FILTERING,
        check=Check(lambda rate: 0 < rate < 1, "Give a share between 0 and 1, such as 0.05."),
    )
    min_score: float | None = flag(
        None,
        "SCORE",
        "Keep only the texts that score at least this.",
        _FILTERING,
        check=Check(lambda score: 0 <= score <= 1, "Scores run from 0 to 1."),
    )
    label_field: str | None = flag(
        None,
        "NAME",
        "Test the reward against this field, which is 1, true or human for natural text, and 0, "
        "false or machine for other text.",
        _FILTERING,
    )

    @property
    def filters(self) -> bool:
        return self.min_score is not None or self.false_positive_rate is not None


@dataclass(frozen=True)
class GenerateOptions(Call, SamplingOptions, TokenizerOptions, MachineOptions, ServerOptions):
    model: StrPath | None = model_flag(f"Sample from {_A_MODEL}. {_FOUND}")
    prompt: Given | None = flag(
        None, "TEXT", "Continue this text. A chat model answers it instead."
    )
    _: KW_ONLY
    count: int = _count(1, "Write this many samples for each prompt.", most=_MOST)
    max_tokens: int = _count(200, "Write at most this many new tokens in each sample.", most=_MOST)
    output: StrPath | None = flag(
        None,
        "FILE",
        "Write the samples to this file, and do not show them. Its suffix chooses JSONL, JSON, "
        "CSV, TSV or Parquet.",
    )
    overwrite: bool = overwrite_flag()
    prompts: StrPath | Iterable[Given] | None = flag(
        None,
        "FILE",
        "Read a prompt from each line of a text file, or from each record of JSONL, CSV, Parquet "
        "and others. - is standard input.",
        _PROMPTS,
    )
    prompt_field: str | None = flag(
        None,
        "NAME",
        "Take each record's prompt from this field. Chat records need no flag, and nor do fields "
        "called prompt or text.",
        _PROMPTS,
    )
    ids: bool = switch("Read each prompt as a list of token ids.", _PROMPTS)
    system: str | None = flag(
        None, "TEXT", "Give this system message to each chat that has none.", _PROMPTS
    )
    chat_template: StrPath | None = like(
        RecordOptions,
        "chat_template",
        help="Write prompts with this Jinja template. 'model' is the model's own, which is the "
        "default where it has one, and 'none' leaves them as plain text.",
        panel=_PROMPTS,
    )
    ignore_eos: bool = switch("Keep writing after an end-of-text or end-of-turn token.", SAMPLES)
    reward: StrPath | None = flag(
        None, "DIR", "Steer toward natural text with this reward from `train`.", _STEERING
    )
    best_of: int | None = _count(
        None,
        "Draft each sample this many times, and keep the draft that --reward prefers. To steer the "
        "drafts as well, add --candidates or --candidate-tokens.",
        _STEERING,
        most=1024,
    )
    candidates: int | None = _count(
        None, "Draft this many candidates at each step. The default is 8.", _STEERING, most=1024
    )
    candidate_tokens: int | None = _count(
        None, "Make each candidate this many tokens long. The default is 8.", _STEERING, most=_MOST
    )
    encoding: str = like(ReadingOptions, "encoding")
    allow_special: bool = like(ReadingOptions, "allow_special")

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        if self.prompt is not None and self.prompts is not None:
            yield Problem("--prompt and --prompts are both given.", "Give only one of them.")
        sizes = [n for n in ("best_of", "candidates", "candidate_tokens") if getattr(self, n)]
        if sizes and not self.reward:
            yield Problem(
                f"{self.flag_of(sizes[0])} is given without --reward.",
                "Add --reward with a folder from `train`.",
            )
        yield from [_NOTHING_TO_CHOOSE] * bool(self.reward and self.is_greedy)


@dataclass(frozen=True, kw_only=True)
class CompareKeywords(Call, SamplingOptions, CorpusOptions, MachineOptions, ServerOptions):
    data: StrPath | None = data_flag(
        "The corpus. Its validation split gives the prompts and the text to match."
    )
    judge: StrPath | None = _judge(
        "Measure quality with this language model, in place of the corpus's n-grams."
    )
    check: AnswerCheck = check_flag("This adds accuracy to the measures.")
    reward: StrPath | None = flag(
        None, "DIR", "Also compare the base model when steered by this reward from `train`."
    )
    show: int = _count(3, "Show the samples of this many prompts.", least=0)
    count: int | None = _count(
        None,
        "Use this many prompts. Four times as many halve the confidence intervals. The default is "
        "from 200 for large models to 1,500 for small ones.",
        SAMPLES,
        least=32,
    )
    max_tokens: int | None = _new_tokens(" --check raises it to 512 or more.")
    server: str | Sequence[str] = like(
        ServerOptions,
        "server",
        metavar="[MODEL=]URL",
        help="Run a model on this vLLM, SGLang or llama.cpp server. Only its tokenizer is read. "
        "MODEL names a compared model or the judge, and defaults to the base model. Repeat the "
        "flag for more servers.",
    )

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        yield from [_NOTHING_TO_CHOOSE] * bool(self.reward and self.is_greedy)


@dataclass(frozen=True, kw_only=True)
class CompareOptions(CompareKeywords):
    models: Sequence[StrPath] = _argument(
        "MODEL",
        f"The base model, and then the models to judge against it. Each is {_A_MODEL}.",
        MISSING,
        as_typed=True,
    )


@dataclass(frozen=True)
class TuneOptions(Call, SamplingOptions, CorpusOptions, MachineOptions):
    model: StrPath | None = model_flag(
        f"The model to tune: {_A_MODEL}. It is never changed. {_FOUND}"
    )
    data: StrPath | None = data_flag(
        "The corpus. The rounds use its training split, and the verdict its validation split."
    )
    output_dir: StrPath = output_dir_flag("out-tuned")
    _: KW_ONLY
    minutes: float | None = flag(
        None,
        "N",
        "Take about this long, with the checks and the verdict. The rounds fill it, unless "
        "--steps is given.",
        check=POSITIVE,
    )
    keep: str = flag(
        "auto",
        "WORD",
        "Choose the weights to write. auto takes the best round's if its verdict is better or "
        "trade-off, and else the base model's. best and last take that round's whatever the "
        "verdict.",
        among=("auto", "best", "last"),
    )
    judge: StrPath | None = _judge(
        "A language model that knows natural text better than the model does. It informs the "
        "reward and measures quality. If it has the model's tokenizer, it is also distilled."
    )
    overwrite: bool = overwrite_flag()
    max_tokens: int | None = _new_tokens()
    rounds: int = _count(
        6, "Run at most this many rounds. Each ends with a check and is saved.", _TRAINING
    )
    reward_weight: float | None = flag(
        None,
        "W",
        "Weigh the reward by this beside the corpus's own loss. 0 is plain fine-tuning. The "
        "default is 0 while the held-out loss falls, and then 1 if the samples loop or have few "
        "words.",
        _TRAINING,
        check=Check(lambda w: w == 0 or POSITIVE.holds(w), "Give a number from 0 up."),
    )
    steps: int | None = _count(
        None, "Take this many steps in each round. Without --minutes, the default is 64.", _TRAINING
    )
    learning_rate: float | None = flag(
        None,
        "RATE",
        "Adam's learning rate. The default is 0.06 divided by the model's width, or 0.025 divided "
        "by it in a round with the reward or distillation.",
        _TRAINING,
        check=POSITIVE,
    )
    batch_tokens: int | None = _count(
        None,
        "Train on about this many tokens of the corpus in a step, and as many of samples, over all "
        "ranks. The default is from 256 to 1,024 on a CPU, and 4,096 on a GPU.",
        _TRAINING,
    )
    block_size: int | None = _count(
        None,
        "Take the corpus's own loss on rows of this many tokens. The default is the model's "
        "context, up to 256 and half of --batch-tokens; for documents and answers, it covers 95% "
        "of them.",
        _TRAINING,
        least=2,
    )
    tensorboard: StrPath | None = _tensorboard()
    on_round: Callable[[Any], object] | None = None
    """It is called with each round, as that is saved."""
