import sys
from dataclasses import replace

from rewardcli.cli.groups import Json
from rewardcli.cli.render.bar import Bar
from rewardcli.cli.render.output import Output
from rewardcli.errors import ConfigurationError
from rewardcli.services.arguments import ScoreOptions


def score(options: ScoreOptions, as_json: Json = False) -> None:
    """Say how natural each text is, from 0 to 1.

    The score is the share of the text that the reward expects to be natural. The percentile
    ranks the text among natural texts of similar length, and --false-positive-rate filters by it.

    To measure the reward's accuracy, give records with a chosen and a rejected answer, records
    with --label-field, or a dataset from `prepare`.
    """
    if not options.files and sys.stdin and sys.stdin.isatty():
        raise ConfigurationError("There is no text to score.", "Name a file, or pipe text in.")

    from rewardcli.cli.render.score import Listing, show_dataset_scores
    from rewardcli.services.score.run import DatasetScores, stream

    out = Output(as_json)
    with Listing(out, has_rows=options.output is None) as listing:
        with Bar(out) as bar:
            result = stream(replace(options, progress=bar), listing.add)
        if isinstance(result, DatasetScores):
            show_dataset_scores(out, result)
        else:
            listing.finish(result, is_filtered=options.filters)
