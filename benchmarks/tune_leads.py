"""Ways to update a model against a reward, each for the same time, beside plain fine-tuning.

python benchmarks/tune_leads.py MODEL DATA [LEAD[=WEIGHT] ...] [--judge J] [--reward DIR]

All of them add their term to the corpus's own loss, and share `tune`'s optimizer, batches and
averaged weights. No round is undone. `steered` needs --reward, a folder from `train`. The judge
informs the reward only, so that the measures are not the ones that the reward was built on. Give
DATA a validation split that `tune.py` does not use.
"""

import argparse
import itertools
import time

import numpy as np
import torch
import torch.nn.functional as F

from rewardcli.generation.request import Request
from rewardcli.models.trainable import Trainable
from rewardcli.policy.learner import Learner
from rewardcli.policy.ranks import Ranks
from rewardcli.policy.rounds import LOT_STEPS
from rewardcli.policy.sampler import batches_of
from rewardcli.progress import silent
from rewardcli.quality.verdict import Baseline, decide
from rewardcli.reward.boundary import online
from rewardcli.reward.steering import Steering
from rewardcli.reward.store import open_reward
from rewardcli.services.compare_inputs import config_of
from rewardcli.services.tune.job import open_job
from rewardcli.services.tune.parts import Parts
from rewardcli.services.tune.settings import TuneSettings

LEADS = {"unlikelihood": 0.2, "frozen": 0.2, "gradient": 0.3, "steered": 1, "spin": 0.1}
DPO_BETA, FROZEN_AFTER = 0.5, 3


def log_p(network, ids, is_new):
    """[rows, positions], and 0 outside the new tokens."""
    ids, is_new = torch.from_numpy(ids), torch.from_numpy(is_new[:, 1:])
    (logits,) = network((ids[:, :-1], is_new))
    nats = F.cross_entropy(logits, ids[:, 1:][is_new], reduction="none")
    return torch.zeros(is_new.shape).masked_scatter(is_new, -nats)


class Lead:
    def __init__(self, parts, reward_folder):
        self.parts, self.plan, self.job = parts, parts.plan(), parts.job
        self.network, self.reward_folder = parts.network, reward_folder
        self.learner = Learner(parts.network, self.job.sampling, None, parts.ranks)
        self.rng = np.random.default_rng(self.plan.seed)
        self.rows = [
            slice(at, at + self.plan.sample_rows)
            for at in range(0, LOT_STEPS * self.plan.sample_rows, self.plan.sample_rows)
        ]

    def lots(self):
        while True:
            self.parts.generator.load(self.network.named())
            yield self.parts.sampler().draw(self.rows[-1].stop, self.rng)

    def natural(self):
        return self.job.text.trained(self.plan.corpus_rows, self.plan.block_size, self.rng)

    def step_with(self, term):
        natural = self.natural()
        loss = -log_p(self.network, natural.ids, natural.is_natural).mean() + term
        return self.learner.descend(loss, {"loss": loss}, self.plan.learning_rate)

    def control(self, weight):
        while True:
            yield self.learner.step(self.natural(), None, self.plan.learning_rate, 0)

    def unlikelihood(self, weight, is_frozen=False):
        """What `tune` does."""
        reward, steps = self.parts.reward(self.plan), online.STEPS
        try:
            for number, lot in enumerate(self.lots()):
                evidence = reward.refresh(lot, self.rng)
                if is_frozen and number == FROZEN_AFTER:
                    online.STEPS = 0
                for flagged in batches_of(lot, evidence, self.plan.sample_rows):
                    yield self.learner.step(
                        self.natural(), flagged, self.plan.learning_rate, weight
                    )
        finally:
            online.STEPS = steps

    def frozen(self, weight):
        """The same, but the reward's network stops learning after the first few lots."""
        return self.unlikelihood(weight, is_frozen=True)

    def gradient(self, weight):
        """The policy gradient of each token's log-odds, which also raises the good tokens."""
        reward = self.parts.reward(self.plan)
        for lot in self.lots():
            evidence, is_new = reward.refresh(lot, self.rng)[1].clip(-3, 3), lot.is_new[1]
            advantage = torch.from_numpy(evidence - evidence[is_new].mean())[:, 1:]
            for rows in self.rows:
                own = log_p(self.network, lot.ids[1, rows], is_new[rows])
                yield self.step_with(-weight * (advantage[rows] * own).sum() / is_new[rows].sum())

    def steered(self, weight):
        """The likelihood of samples that `generate --reward` would write."""
        scorer = open_reward(self.reward_folder).scorer
        steering = Steering(scorer=scorer, candidates=8, tokens=8)
        while True:
            self.parts.generator.load(self.network.named())
            ids = self.job.text.prompted(self.rows[-1].stop, self.rng).ids
            cut = ids.shape[1] - self.job.new_tokens
            keys = self.rng.integers(2**63, size=len(ids)).tolist()
            requests = [
                Request(row[:cut].copy(), self.job.new_tokens, key)
                for row, key in zip(ids, keys, strict=True)
            ]
            ids[:, cut:] = steering.generate(self.parts.generator, requests, self.job.sampling)
            is_new = np.tile(np.arange(ids.shape[1]) >= cut, (len(ids), 1))
            for rows in self.rows:
                own = log_p(self.network, ids[rows], is_new[rows])
                yield self.step_with(-weight * own.sum() / is_new[rows].sum())

    def spin(self, weight):
        """DPO on natural against sampled continuations, from the model that wrote the samples."""
        for lot in self.lots():
            writer = Trainable.of_transformer(self.network.model)
            for rows in self.rows:
                pairs = [(lot.ids[side, rows], lot.is_new[side, rows]) for side in (0, 1)]
                with torch.no_grad():
                    before = [log_p(writer, *pair).sum(1) for pair in pairs]
                after = [log_p(self.network, *pair).sum(1) for pair in pairs]
                margin = (after[0] - before[0]) - (after[1] - before[1])
                yield self.step_with(-weight * F.logsigmoid(DPO_BETA * margin).mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("leads", nargs="*", default=list(LEADS))
    parser.add_argument("--judge")
    parser.add_argument("--reward")
    parser.add_argument("--seconds", type=float, default=150)
    parser.add_argument("--temperature", type=float, default=1.0)
    args = parser.parse_intermixed_args()

    config = config_of("tune", args.data, {"temperature": args.temperature})
    job = open_job(args.model, args.judge, config, TuneSettings(), torch.device("cpu"), silent)
    parts = Parts.of(job, Ranks(), silent)
    unjudged = Parts(job, parts.ranks, parts.network, parts.generator, None, silent)
    referee = unjudged.referee(job.validation, job.source.splits["train"])
    base, names = parts.network.snapshot(), ("quality", "distinct_ngrams", "detector")

    def row(name, steps, measured, verdict=""):
        quality, distinct, detector = (measured.estimates[n].value for n in names)
        # Quality rises with the temperature, so the curve can be read at this row's quality.
        on_curve = np.interp(quality, *curve) if curve else distinct
        print(
            f"| {name} | {steps} | {measured.loss.per_token.value:.3f} | {quality:.3f} "
            f"| {distinct:.1%} | {100 * (distinct - on_curve):+.1f} | {detector:.1%} | {verdict} |",
            flush=True,
        )

    print(
        "| update | steps | validation loss | quality, bits | distinct n-grams | over the "
        "control's curve | detector | against the control |"
    )
    control: Baseline | None = None
    for lead in ["control=0", *args.leads]:
        name, _, weight = lead.partition("=")
        parts.network.assign(base)
        run, started = Lead(parts, args.reward), time.process_time()
        run.learner.begin_round()
        steps = getattr(run, name)(float(weight or LEADS[name]))
        budget = args.seconds * torch.get_num_threads()
        done = itertools.takewhile(lambda _: time.process_time() - started < budget, steps)  # noqa: B023
        count = sum(1 for _ in done)
        steps.close()
        if control is None:
            control = referee.baseline(run.learner.average)
            points = [[m.estimates[n].value for m in control.curve.values()] for n in names[:2]]
            curve = points if control.curve else None
            row("none: the base model", 0, referee.measure(base, stream=2))
            row("control", count, control.base)
        else:
            measured = referee.measure(run.learner.average, stream=1)
            row(lead, count, measured, decide(measured, control).outcome)


if __name__ == "__main__":
    main()
