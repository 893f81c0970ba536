"""Builds the parts of a tuning from a job: its generators, learner, reward and referees."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from rewardcli.corpus.shard import TokenSequence
from rewardcli.generation.generator import Generator, open_generator
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.trainable import Trainable
from rewardcli.policy.learner import Learner
from rewardcli.policy.ranks import Ranks
from rewardcli.policy.referee import Referee
from rewardcli.policy.rounds import LOT_STEPS, Plan, Tuning
from rewardcli.policy.sampler import LotSampler
from rewardcli.progress import Progress
from rewardcli.quality.loss import nats_by_temperature
from rewardcli.quality.passages import Passages
from rewardcli.quality.trial import Trial
from rewardcli.reward.boundary.online import OnlineReward
from rewardcli.reward.judge import Judge
from rewardcli.reward.statistics import statistics_of
from rewardcli.services.compare_inputs import judge_of
from rewardcli.services.tune.job import Job

_LEAST_JUDGED = 16  # pairs in a lot


@dataclass(frozen=True)
class Parts:
    job: Job
    ranks: Ranks
    network: Trainable
    generator: Generator
    judge: Generator | None
    progress: Progress

    @classmethod
    def of(cls, job: Job, ranks: Ranks, progress: Progress) -> "Parts":
        config, settings = job.config, job.settings
        tokens = settings.rounds * (settings.steps_in_a_round or 1000) * job.step_tokens

        def generator_of(model: LanguageModel) -> Generator:
            progress(f"Loading {model.name}", 0, 0)
            generator = open_generator(
                model,
                tokens,
                device=str(job.device),
                precision=config.precision,
                kernel=config.kernel,
            )
            job.source.notes.extend(generator.notes)
            return generator

        generator, judge = generator_of(job.model), generator_of(job.judge) if job.judge else None
        return cls(job, ranks, job.model.trainable(job.device), generator, judge, progress)

    def referee(self, passages: Passages, train: TokenSequence) -> Referee:
        """`train` is the text that a sample should resemble, and should not copy."""
        job, judge = self.job, None
        if self.judge and job.judge_tokenizer:
            judge = judge_of(self.judge, job.judge_tokenizer, self.progress)
        trial = Trial(
            passages, train, job.sampling, judge=judge, seed=job.config.seed, progress=self.progress
        )
        return Referee(trial, self.generator, passages, self.network)

    def _validation_loss(self) -> float:
        """The base model's, on as many passages as a check has."""
        job = self.job
        passages = job.validation.spread(len(job.checked))
        size = job.sampling.vocab_size
        nats = nats_by_temperature(self.generator, passages, size, "the model", self.progress)
        tokens = sum(map(len, passages.rows)) - passages.cuts.sum()
        return float(nats[len(nats) // 2].sum() / tokens)

    def plan(self) -> Plan:
        job, least = self.job, self.ranks.size
        sample_length = np.mean([len(row) for row in job.checked.rows])
        row_length = job.text.trained(64, job.block_size, np.random.default_rng(0)).length.mean()
        return Plan(
            seed=job.config.seed,
            learning_rate=job.settings.rate_for(self.network.width),
            reward_weight=job.settings.reward_weight,
            block_size=job.block_size,
            corpus_rows=max(least, round(job.step_tokens / row_length)),
            sample_rows=max(least, math.ceil(job.step_tokens / sample_length)),
        )

    def sampler(self) -> LotSampler:
        job = self.job
        return LotSampler(
            text=job.text,
            generator=self.generator,
            sampling=job.sampling,
            new_tokens=job.new_tokens,
            ranks=self.ranks,
        )

    def reward(self, plan: Plan) -> OnlineReward:
        job, counted = self.job, self.job.text.counted()
        base = judge = None
        pairs = 0
        if self.judge and job.judge and (theirs := job.judge_tokenizer):
            judge = Judge.of(self.judge, job.source.tokenizer, theirs)
            # The judge gets about as much work as the steps on a lot take.
            share = 3 * job.model.parameters() / job.judge.parameters()
            share /= judge.tokens_per_id(counted)
            pairs = max(_LEAST_JUDGED, int(share * LOT_STEPS * plan.sample_rows))
            if not job.sampling.is_greedy:  # the model's own ranks would give away every token
                base = statistics_of(self.generator, job.sampling.vocab_size, "Running the model")
        readers = [partial(self.ranks.shared, model) if model else None for model in (base, judge)]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(plan.seed % 2**63)
            return OnlineReward(counted, readers[0], readers[1], pairs)

    def tuning(self) -> Tuning:
        job, plan = self.job, self.plan()
        self.progress("Counting n-grams", 0, 0)
        reward = self.reward(plan) if plan.reward_weight else None
        learner = Learner(self.network, job.sampling, job.model.bos, self.ranks)
        referee = None
        if self.ranks.leads:
            referee = self.referee(job.checked, job.text.trained_tokens())
            referee.unseen_loss = self._validation_loss()
        return Tuning(plan, learner, self.sampler(), reward, referee, self.ranks)
