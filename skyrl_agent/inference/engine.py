"""What the rest of the system asks of an engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from skyrl_agent.inference.config import SamplingConfig

if TYPE_CHECKING:
    from torch import Tensor

type Weights = Iterable[tuple[str, Tensor]]
type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Request:
    prompt_ids: Sequence[int]
    sampling: SamplingConfig
    max_tokens: int
    """`sampling.max_generate_length`, or less near the end of the context."""
    seed: int
    stop_ids: frozenset[int] = frozenset()
    stop_texts: tuple[str, ...] = ()
    episode_id: str = ""
    """Requests of one episode share their history, so they belong on one cache."""

    @property
    def max_length(self) -> int:
        return len(self.prompt_ids) + self.max_tokens

    def check_fits(self, max_seq_len: int) -> None:
        if not self.prompt_ids or self.max_tokens < 1 or self.max_length > max_seq_len:
            raise ValueError(f"a prompt and its reply must each have tokens, and at most {max_seq_len} in all")


@dataclass(frozen=True)
class Completion:
    """At least one token. The token that stopped it is included."""

    token_ids: list[int]
    logprobs: list[float]
    """Under the distribution that was sampled from: after temperature, top-k and top-p. 0 when greedy."""
    versions: list[int]
    finish_reason: FinishReason
    waited_seconds: float = 0.0
    """Not the agent's: the time until the first token, and what each sync cost, with computing the context again."""


class Engine(Protocol):
    async def generate(self, request: Request) -> Completion:
        """Sample one reply. Cancelling the call frees the request."""

    async def aclose(self) -> None: ...
