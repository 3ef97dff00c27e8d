"""Implements `TrainingBackend` on the driver: sends each rank its share of a batch, and joins the results."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from skyrl_agent.models.weights import WeightStream
from skyrl_agent.training.backend import AdamSettings, ForwardBackwardResult, Loss, NotInCheckpointError
from skyrl_agent.training.backends.pytorch.worker import MicroBatch, RankInfo, TorchWorker
from skyrl_agent.training.backends.ranks import LocalRank, Ranks
from skyrl_agent.training.packing import PackedBatch


class TorchBackend:
    """Drives ranks that each hold a `TorchWorker`. `TrainingBackend` documents the methods."""

    def __init__(self, ranks: Ranks, infos: Sequence[RankInfo]) -> None:
        self.ranks = ranks
        self.models = infos[0].models
        self.is_in_process = isinstance(ranks, LocalRank)
        self.is_broken = False
        self._data_ranks = [info.data_rank for info in infos]

    @classmethod
    async def connect(cls, ranks: Ranks) -> Self:
        """Asks the ranks what they hold."""
        return cls(ranks, await ranks.run(TorchWorker.info))

    async def forward(self, model: str, batch: PackedBatch) -> Tensor:
        return (await self._compute(model, batch, None)).outputs

    async def forward_backward(self, model: str, batch: PackedBatch, loss: Loss) -> ForwardBackwardResult:
        return await self._compute(model, batch, loss)

    async def optim_step(self, model: str, settings: AdamSettings) -> float | None:
        with self._collective():
            return (await self.ranks.run(TorchWorker.optim_step, model, settings))[0]

    async def weights[T](
        self,
        model: str,
        receive: Callable[[WeightStream], T],
        *,
        file_dtype: torch.dtype | None = None,
        adapter: bool = False,
    ) -> list[T]:
        return await self.ranks.run(TorchWorker.weights, model, receive, file_dtype, adapter)

    async def save(self, model: str, folder: Path) -> None:
        await self.ranks.run(TorchWorker.save, model, folder.absolute())

    async def load(self, model: str, folder: Path) -> None:
        if not all(await self.ranks.run(TorchWorker.load, model, folder.absolute())):
            raise NotInCheckpointError(f"{folder}: holds no {model}. Give another checkpoint.")

    async def export(self, model: str, folder: Path) -> None:
        await self.ranks.run(TorchWorker.export, model, folder.absolute())

    async def offload(self) -> None:
        await self.ranks.run(TorchWorker.offload)

    async def reload(self) -> None:
        await self.ranks.run(TorchWorker.reload)

    async def wait_failed(self) -> str:
        cause = await self.ranks.wait_failed()
        self.is_broken = True
        return cause

    async def _compute(self, model: str, batch: PackedBatch, loss: Loss | None) -> ForwardBackwardResult:
        outputs, metrics = torch.full((batch.size,), torch.nan), defaultdict[str, float](float)
        if not batch.packs:
            return ForwardBackwardResult(outputs, {})
        shares = [
            [MicroBatch(pack, loss and loss.select(pack.indices)) for pack in packs]
            for packs in self.models[model].packer.shares(batch.packs)
        ]
        passes = max(map(len, shares))
        arguments = [(model, shares[data_rank], passes, batch.temperature) for data_rank in self._data_ranks]
        with self._collective():
            results = await self.ranks.scatter(TorchWorker.forward_backward if loss else TorchWorker.forward, arguments)
        # Ranks of one data-parallel group have computed the same thing, so one speaks for each.
        for data_rank, share_results in dict(zip(self._data_ranks, results, strict=True)).items():
            for micro_batch, result in zip(shares[data_rank], share_results, strict=True):
                outputs[micro_batch.pack.indices] = result.outputs
                for name, total in result.metrics.items():
                    metrics[name] += total
        return ForwardBackwardResult(outputs, dict(metrics))

    @contextmanager
    def _collective(self) -> Iterator[None]:
        """Notes an error on one of several ranks, after which the others may wait in a collective for ever."""
        try:
            yield
        except Exception:
            self.is_broken |= len(self._data_ranks) > 1
            raise
