from pathlib import Path
from typing import Annotated

import typer

from rewardcli.cli import options as o
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.progress import silent
from rewardcli.torchrun import is_follower

_TRAINING = "Training"


def tune(
    model: Annotated[
        str,
        typer.Option(
            "--model",
            metavar="MODEL",
            help="The model to tune: a checkpoint, a model folder or a Hugging Face Hub name."
            " It is never changed.",
        ),
    ],
    data: Annotated[
        Path,
        typer.Option(
            "--data",
            metavar="PATH",
            help="The corpus. The rounds use its training split, and the verdict its validation"
            " split.",
        ),
    ],
    output_dir: o.OutputDir = Path("out-tuned"),
    judge: Annotated[
        str | None,
        typer.Option(
            "--judge",
            metavar="MODEL",
            help="A language model that knows natural text better than the model does. It informs"
            " the reward and measures quality, and may have another tokenizer.",
        ),
    ] = None,
    rounds: Annotated[
        int,
        typer.Option(
            metavar="N", help="Run at most this many rounds. Each ends with a check and is saved."
        ),
    ] = 6,
    minutes: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="Finish within this time, with the checks and the verdict. The rounds fill it,"
            " unless --steps is given.",
        ),
    ] = None,
    tensorboard: o.TensorBoard = None,
    overwrite: o.Overwrite = False,
    reward_weight: Annotated[
        float,
        typer.Option(
            metavar="W",
            help="Weigh the reward by this beside the corpus's own loss. 0 is plain fine-tuning.",
            rich_help_panel=_TRAINING,
        ),
    ] = 1.0,
    steps: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Take this many steps in each round. Without --minutes, the default is 64.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    learning_rate: Annotated[
        float | None,
        typer.Option(
            metavar="RATE",
            help="Adam's learning rate. The default is 0.025 divided by the model's width.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    batch_tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Train on about this many tokens of the corpus in a step, and as many of samples,"
            " over all ranks. The default is from 256 to 1,024 on a CPU, and 4,096 on a GPU.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Take the corpus's own loss on rows of this many tokens. The default is the"
            " model's context, up to 256 and half of --batch-tokens; for documents and answers,"
            " it covers 95% of them.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    max_tokens: o.NewTokens = None,
    temperature: o.Temperature = 1.0,
    top_k: o.TopK = None,
    top_p: o.TopP = None,
    seed: o.Seed = 42,
    bos: o.Bos = None,
    train_split: o.TrainSplit = 0.9,
    dtype: o.Dtype = None,
    per_document: o.PerDocument = False,
    prompt_field: o.PromptField = None,
    answer_field: o.AnswerField = None,
    chat_template: o.ChatTemplate = None,
    tokenization: o.Tokenization = "auto",
    meta_path: o.MetaPath = None,
    tokenizer_path: o.TokenizerPath = None,
    tokenizer_option: o.TokenizerOptions = None,
    encoding: o.Encoding = "utf-8",
    text_field: o.TextField = "text",
    allow_special: o.AllowSpecial = False,
    device: o.Device = "auto",
    precision: o.Precision = "auto",
    kernel: o.Kernel = "auto",
    threads: o.Threads = None,
    as_json: o.Json = False,
) -> None:
    """Improve a model against a reward, and keep it only if it is better.

    Give the sampling flags that you will decode with. Each round samples with them, refreshes the
    reward, and updates the model on that reward and on the corpus. A round that is worse is
    undone. If none beats the base model, the output has the base model's weights. After a kill,
    the same command goes on from the last finished round.
    """
    from rewardcli.cli.render.tune import show_round, show_tuning
    from rewardcli.services.tune.run import tune as service

    out = Output(as_json)
    with Bar(out) as bar:
        result = service(
            model,
            data,
            output_dir,
            judge=judge,
            tensorboard=tensorboard,
            progress=silent if is_follower() else bar,
            on_round=lambda finished: show_round(out, bar, finished),
            rounds=rounds,
            minutes=minutes,
            overwrite=overwrite,
            reward_weight=reward_weight,
            steps=steps,
            learning_rate=learning_rate,
            batch_tokens=batch_tokens,
            block_size=block_size,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            bos=bos,
            train_split=train_split,
            dtype=dtype,
            per_document=per_document,
            prompt_field=prompt_field,
            answer_field=answer_field,
            chat_template=chat_template,
            tokenization=tokenization,
            meta_path=meta_path,
            tokenizer_path=tokenizer_path,
            tokenizer_options=o.parse_options(tokenizer_option),
            encoding=encoding,
            text_field=text_field,
            allow_special=allow_special,
            device=device,
            precision=precision,
            kernel=kernel,
            threads=threads,
        )
    if not is_follower():
        show_tuning(out, result)
