"""Proves that a server took in the trainer's weights, from digests and from what it computes.

At start-up, a server that is sent other weights must compute what the trainer does with them. Its tensors are fused,
split over GPUs and perhaps quantized, so few of their digests can equal the trainer's. That first proof shows how each
one follows the trainer, and every later sync is held to that.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from skyrl_agent.inference.engine import WeightSource
from skyrl_agent.models.weights import WeightStream

type Digests = dict[str, str]


@dataclass(frozen=True)
class Delivery:
    """Holds the digests of one sync, on both sides."""

    sent: Digests
    """By the names in a model's files."""
    held: Digests
    """By the server's keys, such as `dp0:pp0:pcp0:tp1:model.norm.weight`."""


class DigestChecker:
    """Checks one server's syncs. `blank` is what it holds when its weights are zeroed, as before every sync."""

    def __init__(self, blank: Digests, perturbed: Delivery, restored: Delivery) -> None:
        self._blank = {key: digest for key, digest in blank.items() if digest != restored.held[key]}
        # Not those whose digest stood still: the CPU build hides its matrices, and FP8 changes only a scale.
        self._following = [
            key for key in restored.held if _name(key) in restored.sent and restored.held[key] != perturbed.held[key]
        ]
        self._identical = {key for key in self._following if restored.held[key] == restored.sent[_name(key)]}
        self._latest = restored

    def faults(self, delivery: Delivery) -> list[str]:
        """Lists the server's tensors that are wrong. The next delivery is compared with this one."""
        before, self._latest = self._latest, delivery
        found = {_name(key): "was not written" for key, zero in self._blank.items() if delivery.held[key] == zero}
        moved = {_name(key) for key in self._following if delivery.held[key] != before.held[key]}
        for key in self._following:
            name = _name(key)
            if key in self._identical and delivery.held[key] != delivery.sent[name]:
                found.setdefault(name, "differs from the trainer's")
            elif delivery.sent[name] != before.sent[name] and name not in moved:
                found.setdefault(name, "did not change, and the trainer's did")
            elif delivery.sent[name] == before.sent[name] and name in moved:
                found.setdefault(name, "changed, and the trainer's did not")
        return [f"{name} {fault}" for name, fault in found.items()]


def digested(stream: WeightStream, digests: Digests) -> Iterator[tuple[str, Tensor]]:
    """Passes the tensors on, and puts this process's share of their digests into `digests`."""
    with ThreadPoolExecutor(1, "digest") as thread:
        hashing: Future[None] | None = None
        for index, (name, tensor) in enumerate(stream.tensors):
            if index % stream.world_size == stream.rank:
                if hashing:
                    hashing.result()  # one at a time, or host memory would fill with copies
                hashing = thread.submit(_record, digests, name, tensor.cpu())
            yield name, tensor
        if hashing:
            hashing.result()


def _record(digests: Digests, name: str, tensor: Tensor) -> None:
    """Stores the digest that vLLM's `/weight_checker` gives."""
    digests[name] = hashlib.sha256(tensor.contiguous().view(-1).view(torch.uint8).numpy().data).hexdigest()


def _name(key: str) -> str:
    return key.rpartition(":")[2].replace(".base_layer.", ".")  # a layer that can take an adapter is wrapped


_TOKENS = 128
_COMMON_TOKENS = 4096  # tokenizers number their tokens by frequency

# Shares of the spread of the probe's log-probabilities. A stale output head is off by more than the whole spread.
_EXACT_TOLERANCE = 0.02
_ROUNDED_TOLERANCE = 0.4


@dataclass(frozen=True)
class Probe:
    """Holds a random text, with the log-probabilities that a server must give it."""

    token_ids: list[int]
    logprobs: list[float]
    """The trainer's."""

    def fault(self, logprobs: Sequence[float], *, is_exact: bool) -> str | None:
        """Says how a server's answer is wrong, if it is. `is_exact` means that both sides compute in float32."""
        mean = fmean(self.logprobs)
        spread = fmean(abs(logprob - mean) for logprob in self.logprobs)
        allowed = max(spread * (_EXACT_TOLERANCE if is_exact else _ROUNDED_TOLERANCE), 1e-5)
        gap = fmean(abs(ours - theirs) for ours, theirs in zip(self.logprobs, logprobs, strict=True))
        if gap <= allowed:
            return None
        return f"its log-probabilities are {gap:.3g} from the trainer's, where rounding explains {allowed:.3g}"


async def take_probes(source: WeightSource, max_seq_len: int) -> tuple[Probe, Probe]:
    """Scores one random text under the perturbed weights, and under the real ones."""
    rng, vocabulary = random.Random(0), min(source.vocab_size, _COMMON_TOKENS)
    token_ids = [rng.randrange(vocabulary) for _ in range(min(_TOKENS, max_seq_len - 1))]
    perturbed = Probe(token_ids, await source.logprobs(token_ids, perturbed=True))
    return perturbed, Probe(token_ids, await source.logprobs(token_ids))
