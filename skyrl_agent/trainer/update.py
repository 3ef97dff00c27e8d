"""The passes of one training step, shared out over the ranks."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from itertools import batched, groupby
from statistics import fmean
from typing import Protocol

import torch
from torch import Tensor

from skyrl_agent.episode import Group
from skyrl_agent.tokens import TokenTree
from skyrl_agent.trainer.batch import Branch, MiniBatch, Sample, build_mini_batch, samples_of
from skyrl_agent.trainer.collectives import rank, summed, summed_numbers, world_size
from skyrl_agent.trainer.config import UpdateConfig
from skyrl_agent.trainer.head import OnEntropy
from skyrl_agent.trainer.objective import Likelihood, Objective, Totals
from skyrl_agent.trainer.packing import Pack, PassCost, computed_tokens, pack_flat, pack_for_ranks, share_out

type Score = Callable[[Pack], Tensor]


class TrainedScore(Protocol):
    def __call__(self, pack: Pack, *, on_entropy: OnEntropy = None) -> Tensor: ...


# Every rank must make as many passes as the others. One that has run out of packs passes over this.
(_FILLER,) = pack_flat([Branch([0, 0], [1], first_term=0)])


@dataclass(frozen=True)
class Update:
    """Every rank builds the same packs from the same groups, so they agree on the work with no messages."""

    config: UpdateConfig
    score: TrainedScore
    score_reference: Score | None
    apply_gradient: Callable[[], float | None]
    """Returns the gradient's norm, or None if it was not finite and so was not applied."""
    cost: PassCost
    uses_trees: bool
    mask_overlong: bool
    version: int
    abandoned: threading.Event
    max_reply_tokens: int | None = None

    def run(self, groups: Sequence[Group]) -> dict[str, float | None]:
        size = self.config.policy_mini_batch_size or len(groups) or 1
        objectives: list[Objective] = []
        for part in batched(groups, size):
            if (objective := self.objective(part, is_first=not objectives)).packs:
                objectives.append(objective)

        totals = Totals()
        norms: list[float | None] = []
        for objective in objectives * self.config.update_epochs_per_batch:
            self.backward(objective, totals, may_abandon=not norms)
            norms.append(self.apply_gradient())
        return self._metrics([e.tree for group in groups for e in group.graded], objectives, totals, norms)

    def imitate(self, trees: Sequence[TokenTree]) -> dict[str, float | None]:
        """One supervised update, which raises the likelihood of the trees' replies."""
        batch = build_mini_batch([Sample(tree, 1.0) for tree in trees], self.config.algorithm, self.version)
        objective, totals = Likelihood(batch, self._packs(batch), self.config.algorithm), Totals()
        self.backward(objective, totals)
        metrics = self._metrics(trees, [objective], totals, [self.apply_gradient()])
        return metrics | dict.fromkeys(("policy/clip_fraction", "policy/kl", "policy/logprob_gap"))

    def objective(self, groups: Sequence[Group], *, is_first: bool = True) -> Objective:
        algorithm = self.config.algorithm
        masks, limit = self.mask_overlong, self.max_reply_tokens
        samples = [s for g in groups for s in samples_of(g, algorithm, mask_overlong=masks, max_reply_tokens=limit)]
        batch = build_mini_batch(samples, algorithm, self.version)
        packs = self._packs(batch)
        objective = Objective(batch, packs, algorithm)
        if self.score_reference:
            self._fill(objective.reference_logprobs, self.score_reference, packs)
        # Later mini-batches will meet changed weights. The first gets its old log-probabilities as it trains.
        self._fill(objective.old_logprobs, self.score, objective.packs_needed_early() if is_first else packs)
        return objective

    def backward(self, objective: Objective, totals: Totals, *, may_abandon: bool = True) -> None:
        """Add the mini-batch's gradient to the parameters."""
        for pack in self._own(objective.packs):
            if may_abandon:
                self._raise_if_abandoned()
            if pack is None:
                loss = self.score(_FILLER).sum() * 0
            else:
                loss = objective.loss(pack, self.score(pack, on_entropy=totals.add_entropy), totals)
            (loss * world_size()).backward()  # FSDP averages over the ranks, and the terms' weights want a sum

    def _packs(self, batch: MiniBatch) -> list[Pack]:
        if self.uses_trees:
            return pack_for_ranks(batch.branches, self.config.token_budget, self.cost, world_size())
        return pack_flat(batch.branches)

    @torch.no_grad()
    def _fill(self, logprobs: Tensor, score: Score, packs: Sequence[Pack]) -> None:
        """Score `packs`, and give every rank all the results."""
        if not packs:
            return
        found = torch.zeros_like(logprobs)
        for pack in self._own(packs):
            self._raise_if_abandoned()
            if pack is None:
                score(_FILLER)
            else:
                found[pack.terms] = score(pack).cpu()
        terms = torch.cat([pack.terms for pack in packs])
        logprobs[terms] = summed(found)[terms]

    def _own(self, packs: Sequence[Pack]) -> Iterator[Pack | None]:
        """Each stem is closed once the last pack on it has been dealt with."""
        own = share_out(packs, self.cost, world_size())[rank()]
        for stem, on_it in groupby(own, lambda pack: None if pack is None else pack.stem):
            yield from on_it
            if stem:
                stem.close()

    def _raise_if_abandoned(self) -> None:
        if summed_numbers([self.abandoned.is_set()])[0]:
            raise InterruptedError

    def _metrics(
        self, trees: Sequence[TokenTree], objectives: list[Objective], totals: Totals, norms: list[float | None]
    ) -> dict[str, float | None]:
        gaps = [o.logprob_gaps(pack) for o in objectives for pack in self._own(o.packs) if pack is not None]
        own_gaps = (sum(gap.sum().item() for gap in gaps), sum(map(len, gaps)))
        loss, terms, clipped, kl, entropy, gap, compared = summed_numbers([*astuple(totals), *own_gaps])
        applied = [norm for norm in norms if norm is not None]
        packs = [pack for objective in objectives for pack in objective.packs]
        return {
            "policy/loss": loss / len(norms) if norms else None,
            "policy/grad_norm": fmean(applied) if applied else None,
            "policy/clip_fraction": clipped / terms if terms else None,
            "policy/kl": kl / terms if terms and self.score_reference else None,
            "policy/entropy": entropy / terms if terms else None,
            "policy/logprob_gap": gap / compared if compared else None,
            "policy/updates": len(applied),
            "policy/nonfinite_updates": len(norms) - len(applied),
            "tokens/trained": sum(len(pack.terms) for pack in packs),
            "tokens/computed": computed_tokens(packs),
            "tokens/flat": sum(len(tree.token_ids(leaf)) for tree in trees for leaf in tree.leaves()),
        }
