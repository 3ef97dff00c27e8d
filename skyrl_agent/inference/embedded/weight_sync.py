"""Sends the trainer's weights to the embedded engine, which refuses weights that leave any of its tensors out."""

import asyncio
import shutil
from functools import partial
from pathlib import Path

from skyrl_agent.inference.embedded.engine import EmbeddedEngine
from skyrl_agent.inference.engine import WeightSource
from skyrl_agent.models.weights import WeightStream, read_safetensors


class EmbeddedSync:
    """Copies the tensors of a trainer in this process. Those of other processes come through files in `folder`."""

    def __init__(self, engine: EmbeddedEngine, source: WeightSource, folder: Path) -> None:
        self._engine = engine
        self._source = source
        self._folder = folder.absolute()

    async def start(self, version: int) -> None:
        if self._source.adapter:
            await self._send(version, adapter=False)
        await self.publish(version)

    async def before_update(self) -> None:
        """The engine keeps its memory."""

    async def publish(self, version: int) -> None:
        await self._send(version, adapter=self._source.adapter is not None)

    async def _send(self, version: int, *, adapter: bool) -> None:
        if self._source.is_in_process:  # the engine's thread reads the stream
            (weights,) = await self._source.weights(lambda stream: stream.tensors, adapter=adapter)
            await self._engine.load_weights(weights, version, adapter=adapter)
            return
        # A name of its own for each version, so that no cache of a shared file system can serve an older one.
        folder = self._folder / f"{'adapter' if adapter else 'version'}_{version}"
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)  # left by a run that was killed
        try:
            await self._source.weights(partial(WeightStream.write, folder=folder), adapter=adapter)
            await self._engine.load_weights(read_safetensors(folder), version, adapter=adapter)
        finally:
            await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
