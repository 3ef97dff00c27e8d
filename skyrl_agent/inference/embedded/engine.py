"""The embedded engine: continuous batching on a transformers model, in a thread of this process."""

import asyncio
import random
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from skyrl_agent.inference.config import EngineConfig, SamplingConfig
from skyrl_agent.inference.embedded.decoders import DecodeSequence, create_decoder
from skyrl_agent.inference.embedded.forward import add_adapter, copy_weight
from skyrl_agent.inference.engine import Completion, Decode, FinishReason, Request, ends_in_stop
from skyrl_agent.models.layers import stored_buffers
from skyrl_agent.models.weights import AdapterShape, Weights

_BLOCK = 256
_BELOW_ONE = 1 - 1e-12


@dataclass(eq=False)
class _Generation:
    request: Request
    context: DecodeSequence
    rng: random.Random
    result: asyncio.Future[Completion]
    submitted: float
    sampling_seconds: float = 0.0
    """Since its first token, less what syncs cost. All other time is waiting."""
    is_recomputing: bool = False
    """New weights came, and it has had no token since."""
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    kept_ids: list[list[int]] = field(default_factory=list)

    @property
    def reply_ids(self) -> list[int]:
        return self.context.token_ids[len(self.request.prompt_ids) :]

    def completion(self, reason: FinishReason) -> Completion:
        waited = time.monotonic() - self.submitted - self.sampling_seconds
        return Completion(self.reply_ids, self.logprobs, self.versions, reason, waited, self.kept_ids)


class EmbeddedEngine:
    """Samples from `model`, which it owns. Requests join the batch between forward passes, and leave as they end."""

    def __init__(
        self,
        model: PreTrainedModel,
        decode: Decode,
        config: EngineConfig,
        max_seq_len: int,
        adapter: AdapterShape | None = None,
    ) -> None:
        self.version = 0
        self._adapter_names = add_adapter(model, adapter) if adapter else set()
        self._model = model.requires_grad_(False)
        self._decode = decode
        self._max_running = config.max_num_seqs
        self._max_seq_len = max_seq_len
        self._decoder = create_decoder(model, config, max_seq_len)
        self._waiting: deque[_Generation] = deque()
        self._running: list[_Generation] = []
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="engine")
        self._model_lock = asyncio.Lock()
        self._serving: asyncio.Task[None] | None = None
        self._has_whole_weights = True

    @property
    def computed_tokens(self) -> int:
        return self._decoder.computed_tokens

    async def generate(self, request: Request) -> Completion:
        request.check_fits(self._max_seq_len)
        context = DecodeSequence(list(request.prompt_ids), request.max_length)
        job = _Generation(request, context, random.Random(request.seed), asyncio.Future(), time.monotonic())
        self._waiting.append(job)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        return await job.result

    async def load_weights(self, weights: Weights, version: int, *, adapter: bool = False) -> None:
        """Sample from these weights, the base model's or the `adapter`'s, and reuse nothing that older ones gave."""
        async with self._model_lock:
            self._has_whole_weights = False  # and so it stays, if the copy fails or this call is cancelled
            await asyncio.get_running_loop().run_in_executor(self._thread, self._copy, weights, adapter)
            self._decoder.forget()
            self.version, self._has_whole_weights = version, True
            for job in self._running:
                job.is_recomputing = True

    async def aclose(self) -> None:
        for job in (*self._waiting, *self._running):
            job.result.cancel()
        if self._serving:
            await self._serving
        self._thread.shutdown()

    def _copy(self, weights: Weights, adapter: bool) -> None:
        missing = dict(self._model.named_parameters())
        missing |= {name: self._model.get_buffer(name) for name in stored_buffers(self._model)}
        missing = {name: tensor for name, tensor in missing.items() if (name in self._adapter_names) == adapter}
        with torch.no_grad():
            for name, tensor in weights:
                copy_weight(missing.pop(name), tensor)
        if missing:
            raise ValueError(f"the new weights lack {next(iter(missing))}")

    async def _serve(self) -> None:
        try:
            await self._run_passes()
        except Exception as error:  # or its requests would wait for ever
            for job in (*self._waiting, *self._running):
                if not job.result.done():
                    job.result.set_exception(error)

    async def _run_passes(self) -> None:
        while self._waiting or self._running:
            started = time.monotonic()
            async with self._model_lock:
                self._schedule()
                if not self._running:
                    continue
                # A pass that recomputes one context holds up all the others too.
                is_catching_up = any(job.is_recomputing for job in self._running)
                charged = [] if is_catching_up else [job for job in self._running if job.logprobs]
                try:
                    finished = await asyncio.get_running_loop().run_in_executor(self._thread, self._step)
                except Exception as error:  # out of memory, say: the batch fails, and the engine lives on
                    self._decoder.forget()
                    for job in self._running:
                        if not job.result.done():
                            job.result.set_exception(error)
                else:
                    for job in charged:
                        job.sampling_seconds += time.monotonic() - started
                    for job, reason in finished:
                        if not job.result.done():
                            job.result.set_result(job.completion(reason))

    def _schedule(self) -> None:
        for job in [job for job in self._running if job.result.done()]:
            self._running.remove(job)
            self._decoder.release(job.context)
        while self._waiting and len(self._running) < self._max_running:
            job = self._waiting[0]
            if not job.result.done():
                if not self._decoder.admit(job.context):
                    break
                self._running.append(job)
            self._waiting.popleft()

    @torch.no_grad()
    def _step(self) -> list[tuple[_Generation, FinishReason]]:
        if not self._has_whole_weights:
            raise RuntimeError("the engine's last sync broke off, so its weights are of no one version")
        logits, rows = self._decoder.step([job.context for job in self._running])
        ready: defaultdict[SamplingConfig, list[_Generation]] = defaultdict(list)
        for job in self._running:
            if job.context in rows:
                ready[job.request.sampling].append(job)
        finished = []
        for sampling, jobs in ready.items():
            kept = restricted(logits, sampling)
            drawn = sample(kept, [rows[job.context] for job in jobs], [job.rng.random() for job in jobs], sampling)
            for job, token, logprob in zip(jobs, *drawn, strict=True):
                job.context.token_ids.append(token)
                job.logprobs.append(logprob)
                job.versions.append(self.version)
                if job.request.needs_kept_ids:
                    job.kept_ids.append(kept[rows[job.context]].isfinite().nonzero()[:, 0].tolist())
                job.is_recomputing = False
                if reason := self._finish_reason(job):
                    finished.append((job, reason))
        return finished

    def _finish_reason(self, job: _Generation) -> FinishReason | None:
        request = job.request
        if job.context.token_ids[-1] in request.stop_ids:
            return "stop"
        if request.stop_texts and ends_in_stop(job.reply_ids, request.stop_texts, self._decode):
            return "stop"
        return "length" if len(job.logprobs) == request.max_tokens else None


def sample(
    logits: Tensor, rows: list[int], uniforms: list[float], config: SamplingConfig
) -> tuple[list[int], list[float]]:
    """Sample one token from each of `rows` of what `restricted` gave, and return them with their log-probabilities.

    `uniforms` are uniform in [0, 1), one for each token, so that a request's reply does not depend on its batch.
    """
    if config.temperature == 0:
        return logits.argmax(dim=-1)[rows].tolist(), [0.0] * len(rows)
    probabilities = logits.softmax(dim=-1)
    if missing := -probabilities.shape[-1] % _BLOCK:
        probabilities = pad(probabilities, (0, missing))
    # A block of the vocabulary first, then a token in it: a running sum of the whole, in float64, is slow.
    blocks = probabilities.unflatten(1, (-1, _BLOCK))
    index = torch.tensor(rows, device=logits.device)
    block, rest = _pick(blocks.sum(dim=-1)[index], torch.tensor(uniforms, dtype=torch.float64, device=logits.device))
    tokens = block * _BLOCK + _pick(blocks[index, block], rest)[0]
    return tokens.tolist(), probabilities[index, tokens].log().tolist()


def _pick(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The column of each row that its draw falls in, and how far into it, which is again uniform in [0, 1)."""
    edges = pad(weights.cumsum(dim=-1, dtype=torch.float64), (1, 0))
    targets = uniforms.clamp(max=_BELOW_ONE)[:, None] * edges[:, -1:]
    ends = torch.searchsorted(edges, targets, right=True)
    low, high = edges.gather(1, ends - 1), edges.gather(1, ends)
    return ends[:, 0] - 1, ((targets - low) / (high - low))[:, 0]


def restricted(logits: Tensor, config: SamplingConfig) -> Tensor:
    """Apply the temperature, top-k and top-p. A token that is cut gets minus infinity."""
    if not torch.isfinite(logits.amax(dim=-1)).all():
        raise FloatingPointError("the model's logits are not finite; its weights have diverged")
    if config.temperature == 0:
        return logits
    logits = logits.float() if config.temperature == 1 else logits.float() / config.temperature
    if 0 < config.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(config.top_k).values[:, -1:], -torch.inf)
    if config.top_p < 1:
        probabilities, order = logits.softmax(dim=-1).sort(descending=True)
        beyond = probabilities.cumsum(dim=-1) - probabilities >= config.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits
