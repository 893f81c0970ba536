"""One round of tuning: choose the update, take its steps, and check the result."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from rewardcli.corpus.shard import TokenSequence
from rewardcli.generation.generator import Generator
from rewardcli.generation.request import Request, TokenIds
from rewardcli.generation.server.model import generator_for
from rewardcli.metrics import Log, win_shares
from rewardcli.models.language_model import LanguageModel
from rewardcli.models.runtime import pick_precision
from rewardcli.models.trainable import Trainable, Weights
from rewardcli.models.weights import NotFiniteError
from rewardcli.quality.check import Array
from rewardcli.quality.loss import nats_by_temperature
from rewardcli.quality.passages import Passages
from rewardcli.quality.trial import JudgeOfIds, Trial
from rewardcli.quality.verdict import LOSS, MEASURES, Measured
from rewardcli.reward.boundary.online import OnlineReward
from rewardcli.reward.judge import Judge
from rewardcli.reward.statistics import statistics_of
from rewardcli.services.compare_inputs import judge_of
from rewardcli.services.tune.budget import Budget, Sizes
from rewardcli.services.tune.choice import Round, Update, choose
from rewardcli.services.tune.job import Job
from rewardcli.services.tune.learner import Flagged, Learner
from rewardcli.services.tune.ranks import Ranks
from rewardcli.services.tune.referee import Referee, Standing

LOT_STEPS = 16  # steps on one lot of samples; after that the model has moved too far from them
_STEPS = 64  # in a round, where neither --steps nor --minutes says
# Adam's best rate falls as a model widens, and the reward's gradient is the noisier.
_PLAIN_RATE_TIMES_WIDTH, _PAID_RATE_TIMES_WIDTH = 0.06, 0.025
_LEAST_JUDGED = 16  # pairs in a lot
# The unlikelihood's weight at --reward-weight 1, for each nat of the base model's loss. A model
# with more to predict in each token can spare more.
_WEIGHT_PER_NAT = 0.165
_CAUTION = 0.6  # after going back, the learning rate and either weight shrink by this
# Distillation's targets have little noise and the judge makes them dear, so its steps take this
# share of the usual tokens, down to this many.
_DISTILLED_SHARE, _FEWEST_DISTILLED = 0.25, 256


class Tuner:
    """All ranks run the same rounds. Only rank 0 has a referee, and its decisions are shared."""

    def __init__(self, job: Job, network: Trainable, ranks: Ranks, budget: Budget) -> None:
        self._job, self._ranks, self._budget = job, ranks, budget
        asked = job.options.precision
        precision = pick_precision(asked, job.device)
        # The checks see the weights as they are saved, since rounding can hide a small update.
        self._generator = self._sampler = self._generator_of(job.model, "float32")
        if precision != "float32":
            self._sampler = self._generator_of(job.model, precision)
        trial = job.checked.rows if job.judge_tokenizer is job.source.tokenizer else ()
        self._judge = self._generator_of(job.judge, asked, trial) if job.judge else None
        self._learner = Learner(network, job.sampling, job.model.bos, ranks, precision)
        sample_length = np.mean([len(row) for row in job.checked.rows])
        row_length = job.text.trained(64, job.block_size, np.random.default_rng(0)).length.mean()
        self._corpus_rows = max(ranks.size, round(job.step_tokens / row_length))
        self._sample_rows = max(ranks.size, math.ceil(job.step_tokens / sample_length))
        fewer = max(_FEWEST_DISTILLED, _DISTILLED_SHARE * job.step_tokens)
        self._distilled_rows = max(ranks.size, round(min(job.step_tokens, fewer) / row_length))
        self._has_reward = False
        self._anchor: Weights = []
        """The weights with which distillation began."""

        self.base = self.best = self.last = network.snapshot()
        self.rounds: list[Round] = []
        self._best_standing: Standing | None = None

    def plan(self) -> tuple[Sizes, float]:
        job, generator = self._job, self._generator

        def read(passages: Passages) -> None:
            size, progress = job.sampling.vocab_size, job.options.progress
            nats_by_temperature(generator, passages, size, "the model", progress)
            if len(passages) == 1:  # so that compiling the sampler is not taken for its speed
                generator.generate([Request(passages.rows[0][:1], 2, 0, ())], job.sampling)

        def judge(passages: Passages) -> None:
            if self._by_judge:
                self._by_judge([row[:-1] for row in passages.rows], passages.tokenizer)

        return self._budget.plan(job, read, judge)

    def measure_base(self, sizes: Sizes) -> None:
        """The base model's half of the verdict comes first, and shows how long the rest takes."""
        job, self._sizes = self._job, sizes
        self.final = self._referee(job.validation.spread(sizes.verdict), job.source.splits["train"])
        with self._budget.timing("verdict"):
            unseen = self.final.baseline.base.loss.per_token.value
        checks = self._referee(job.checked.spread(sizes.check), job.text.trained_tokens())
        self.checks = replace(checks, samples=sizes.samples, unseen_loss=unseen)
        with self._budget.timing("check"):
            self._base_loss = self.checks.baseline.base.loss.per_token.value

    def _referee(self, passages: Passages, train: TokenSequence) -> Referee:
        """`train` is the text that a sample should resemble, and should not copy."""
        job, most = self._job, self._sizes.new_tokens
        rows = [row[: cut + most] for row, cut in zip(passages.rows, passages.cuts, strict=True)]
        passages = replace(passages, rows=rows, limits=passages.limits.clip(max=most))
        seed, progress = job.options.seed, job.options.progress
        trial = Trial(
            passages, train, job.sampling, judge=self._by_judge, seed=seed, progress=progress
        )
        return Referee(trial, self._generator, passages, self._learner.network, self.base)

    @cached_property
    def _by_judge(self) -> JudgeOfIds | None:
        theirs, progress = self._job.judge_tokenizer, self._job.options.progress
        return judge_of(self._judge, theirs, progress) if self._judge and theirs else None

    def _generator_of(
        self, model: LanguageModel, precision: str, trial: Iterable[TokenIds] = ()
    ) -> Generator:
        job, options = self._job, self._job.options
        options.progress(f"Loading {model.name}", 0, 0)
        tokens = options.rounds * (self._steps_wanted or 1000) * job.step_tokens
        machine = replace(options, device=str(job.device), precision=precision)
        generator = generator_for(model, tokens, machine, trial)
        assert isinstance(generator, Generator)
        job.source.notes.extend(note for note in generator.notes if note not in job.source.notes)
        return generator

    @cached_property
    def _reward(self) -> OnlineReward:
        self._job.options.progress("Counting n-grams", 0, 0)
        job, counted, self._has_reward = self._job, self._job.text.counted(), True
        base = judge = None
        pairs = 0
        if self._judge and job.judge and (theirs := job.judge_tokenizer):
            judge = Judge.of(self._judge, job.source.tokenizer, theirs)
            # The judge gets about as much work as the steps on a lot take.
            share = 3 * job.model.parameters() / job.judge.parameters()
            share /= judge.tokens_per_id(counted)
            pairs = max(_LEAST_JUDGED, int(share * LOT_STEPS * self._sample_rows))
            if not job.sampling.is_greedy:  # the model's own ranks would give away every token
                base = statistics_of(self._sampler, job.sampling.vocab_size, "Running the model")
        readers = [partial(self._ranks.shared, model) if model else None for model in (base, judge)]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.options.seed % 2**63)
            return OnlineReward(counted, readers[0], readers[1], pairs)

    @property
    def _steps_wanted(self) -> int | None:
        """In a round. None if the clock decides."""
        options = self._job.options
        return options.steps or (None if options.minutes else _STEPS)

    @property
    def best_round(self) -> int:
        return max((r.number for r in self.rounds if r.outcome == "best"), default=0)

    def _choose(self) -> Update:
        best = self._best_standing.measured if self._best_standing else self.checks.baseline.base
        fault = partial(self.checks.fault, best) if self.checks.samples else None
        return choose(self._job, self.rounds, self._base_loss, fault)

    @property
    def last_round(self) -> int:
        """Of those whose weights were finite."""
        return max((r.number for r in self.rounds if r.measures), default=0)

    def run_round(self, seconds: float, most_seconds: float, log: Log) -> Round:
        """It ends after --steps or, without them, as near to `seconds` as it can."""
        options, now = self._job.options, self._budget.now
        started, number = now(), len(self.rounds) + 1
        update, base_loss = self._ranks.agreed(lambda: (self._choose(), self._base_loss))
        caution = _CAUTION ** sum(r.outcome == "undone" for r in self.rounds if update.is_like(r))
        weight, share = caution * update.reward_weight, caution * update.judge_weight
        usual = _PAID_RATE_TIMES_WIDTH if weight or share else _PLAIN_RATE_TIMES_WIDTH
        rate = caution * (options.learning_rate or usual / self._learner.network.width)
        target, deadline = (
            started + (most_seconds if options.steps else seconds),
            started + most_seconds,
        )
        was_undone = bool(self.rounds) and self.rounds[-1].outcome == "undone"
        parent, first = self.best_round if was_undone else number - 1, self.steps
        if share and not self._anchor:
            best = self.best_round
            is_lower = best and self.rounds[best - 1].measures["val_loss"] < base_loss
            parent, self._anchor = (best, self.best) if is_lower else (0, self.base)
            self._learner.go_back(self._anchor)

        steps = 0
        self._learner.begin_round()
        try:
            scaled = weight * _WEIGHT_PER_NAT * base_loss
            for figures in self._steps(number, rate, scaled, share, target, deadline):
                steps += 1
                log(first + steps, {"round": number, **figures})
                if wanted := self._steps_wanted:
                    options.progress(f"Round {number}", steps, wanted, "steps")
                else:
                    whole = max(1, int(seconds))
                    options.progress(f"Round {number}", min(whole, int(now() - started)), whole)
        except NotFiniteError:
            trained, checked = now(), _diverged(self._learner.average)
        else:
            trained = now()
            checked = self._ranks.agreed(lambda: self._check(self._learner.average, bool(weight)))
        if checked["measures"]:
            self.last = self._learner.average
        if checked["outcome"] == "best":
            self.best = self._learner.average
        elif checked["outcome"] == "undone":
            self._learner.go_back(self.best)
        self.rounds.append(
            Round(
                number=number,
                parent=parent,
                steps=steps,
                samples=steps * self._sample_rows if weight else 0,
                learning_rate=rate,
                reward_weight=weight,
                judge_weight=share,
                why=update.why,
                seconds=now() - started,
                training_seconds=trained - started,
                **checked,
            )
        )
        return self.rounds[-1]

    @property
    def steps(self) -> int:
        return sum(r.steps for r in self.rounds)

    def _steps(
        self, number: int, rate: float, weight: float, share: float, target: float, deadline: float
    ) -> Iterable[dict[str, float]]:
        job, budget, left = self._job, self._budget, self._steps_wanted or math.inf

        def has_time(since: float, until: float, part: float = 1) -> bool:
            ask = partial(budget.can_repeat, since, until, part)
            return until == math.inf or self._ranks.agreed(ask)

        if share:
            self._sampler.load(self._learner.network.named(self._anchor))
        rows = self._distilled_rows if share else self._corpus_rows
        for lot in itertools.count():
            began, count = budget.now(), int(min(LOT_STEPS, left))
            # The corpus has numbers of its own, so that the control trains on the same rows.
            for_corpus, for_samples = (
                np.random.default_rng([job.options.seed % 2**64, number, lot, use])
                for use in (0, 1)
            )
            batches, figures = self._flag(count, for_samples) if weight else ([None] * count, {})
            for done, flagged in enumerate(batches):
                stepped = budget.now()
                natural = job.text.trained(rows, job.block_size, for_corpus)
                if share:
                    losses = self._learner.distil(natural, partial(self._mixture, share), rate)
                else:
                    losses = self._learner.step(natural, flagged, rate, weight)
                if not done:
                    budget.cost["step"] = budget.now() - began
                yield losses | figures
                # A lot of samples is dear, so it is used up if the run has the time.
                if not has_time(stepped, deadline if weight else target):
                    return
            left -= count
            if not left or (weight and not has_time(began, target, 0.5)):
                return

    def _mixture(self, share: float, rows: Sequence[Array]) -> torch.Tensor:
        """[tokens, vocabulary]: the anchor's and the judge's probabilities after each token."""
        assert self._judge
        size = self._job.sampling.vocab_size
        ours, theirs = (
            torch.cat([logits[:, :size].softmax(-1) for logits in generator.read(rows)])
            for generator in (self._sampler, self._judge)
        )
        return ours.lerp_(theirs, share)

    def _flag(
        self, steps: int, rng: np.random.Generator
    ) -> tuple[Iterable[Flagged | None], dict[str, float]]:
        """A batch of fresh samples for each step, and how the reward sees them."""
        job, generator, rows = self._job, self._sampler, self._sample_rows
        generator.load(self._learner.network.named())
        write = partial(self._ranks.shared, partial(generator.generate, sampling=job.sampling))
        lot = job.text.lot(steps * rows, write, job.new_tokens, generator.context, rng)
        evidence = self._reward.refresh(lot, rng)
        natural, sampled = evidence.sum(axis=2)
        figures = {
            "reward": float(sampled.sum() / max(1, lot.is_new[1].sum())),
            "reward_win_rate": float(win_shares(natural - sampled).mean()),
        }
        # A reward that does no better than chance, by two standard errors, pays nothing.
        if figures["reward_win_rate"] <= 0.5 + 1 / math.sqrt(len(natural)):
            return [None] * steps, figures
        parts = (slice(start, start + rows) for start in range(0, len(lot.cut), rows))
        is_new = lot.is_new[1]
        return (Flagged.of(lot.ids[1, p], evidence[1, p], is_new[p]) for p in parts), figures

    def _check(self, weights: Weights, is_paid: bool) -> dict[str, Any]:
        """A round is judged by its loss, and if it used the reward, by its samples too."""
        checks, best = self.checks, self._best_standing
        try:
            with self._budget.timing("check"):
                new = checks.standing(weights)
        except NotFiniteError:
            return _diverged(weights)
        loss = new.measured.loss.per_token.value
        if is_paid:
            has_fallen, leads = checks.has_fallen(new, best), best is None or new.rank > best.rank
            plain = [r for r in self.rounds if r.outcome == "best" and not r.reward_weight]
            if best and plain:
                # The reward may not cost more loss than a verdict would notice beside plain tuning.
                lowest = checks.excused(plain[-1].measures["val_loss"])
                has_fallen |= checks.excused(loss) > (1 + MEASURES[LOSS].margin) * lowest
                if plain[-1].number == self.best_round:  # it has a known fault, so doubts are moot
                    leads = new.lead > best.lead
        else:
            has_fallen = checks.against(new, best).changes[LOSS] == "worse"
            leads = best is None or loss < best.measured.loss.per_token.value
        if leads and not has_fallen:
            self._best_standing = new
        return {
            "weights_sha256": sha256_of(weights),
            "measures": values_of(new.measured),
            "verdict": new.verdict.outcome,
            "reason": new.verdict.reason,
            "outcome": "undone" if has_fallen else "best" if leads else "continued",
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "learner": self._learner.state_dict(),
            "reward": self._reward.state_dict() if self._has_reward else None,
            "best": self.best if self.best_round else None,
            "last": self.last,
            "anchor": self._anchor,
            "sizes": asdict(self._sizes),
        }

    def resume(self, rounds: list[Round], state: dict[str, Any]) -> None:
        def placed(weights: Weights) -> Weights:
            return [weight.to(self._learner.network.device) for weight in weights]

        self.rounds = rounds
        self._learner.load_state_dict(state["learner"])
        if state["reward"]:
            self._reward.load_state_dict(state["reward"])
        # Release 0.2 did not keep the last round's average, and did not distil.
        self.last = placed(state.get("last", state["learner"]["weights"]))
        self._anchor = placed(state.get("anchor", []))
        if state["best"]:
            self.best = placed(state["best"])
            if self._ranks.leads:
                self._best_standing = self.checks.standing(self.best)


def _diverged(weights: Weights) -> dict[str, Any]:
    return {
        "weights_sha256": sha256_of(weights),
        "measures": {},
        "verdict": "worse",
        "reason": "Its logits or gradients held NaN or infinity. A lower --learning-rate may help.",
        "outcome": "undone",
    }


def values_of(measured: Measured) -> dict[str, float]:
    estimates = {"val_loss": measured.loss.per_token, **measured.estimates}
    return {name: estimate.value for name, estimate in estimates.items()}


def sha256_of(weights: Weights) -> str:
    digest = hashlib.sha256()
    for weight in weights:
        digest.update(weight.cpu().contiguous().numpy().data)
    return digest.hexdigest()
