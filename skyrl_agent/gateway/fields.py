"""Reads a request's body, and refuses the fields that the gateway cannot honour."""

import json
import logging
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError

from skyrl_agent.models.messages import InvalidRequestError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Refusal:
    fields: tuple[str, ...]
    reason: str
    defaults: tuple[Any, ...] = ()
    """Values that ask for nothing, as an empty one does."""


_REFUSALS = (
    _Refusal(
        ("response_format", "text.format", "output_config.format", "output_format", "structured_outputs"),
        "constrained decoding would sample from another distribution than the one that is trained. "
        "Ask for the format in the prompt, or force a tool call with tool_choice",
        ({"type": "text"},),
    ),
    _Refusal(
        ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "logit_bias", "bad_words", "min_tokens"),
        "it would sample from another distribution than the one that is trained. Leave it out",
    ),
    _Refusal(
        ("frequency_penalty", "presence_penalty", "min_p", "ignore_eos", "stop_token_ids"),
        "sampling is the run's, and the trainer does not compute it that way. Leave it out",
    ),
    _Refusal(("repetition_penalty", "best_of"), "the trainer does not compute it. Leave it out", (1,)),
    _Refusal(
        ("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids", "echo"),
        "the gateway records tokens for the trainer, and does not return them. Leave it out",
    ),
    _Refusal(
        ("chat_template", "chat_template_kwargs"),
        "every request has the run's template. Set it under generator.gateway",
    ),
    _Refusal(("continue_final_message",), "a reply cannot be prefilled. End the messages with a user's"),
    _Refusal(("functions", "function_call"), "it is the older form of tools. Send tools and tool_choice"),
    _Refusal(("audio", "modalities"), "the model writes only text. Leave it out", (["text"],)),
    _Refusal(
        ("web_search_options", "mcp_servers", "container", "moderation"), "only a provider can run it. Turn it off"
    ),
    _Refusal(("background", "conversation", "prompt"), "it needs a provider's storage. Send the messages in input"),
    _Refusal(
        ("truncation", "truncate_prompt_tokens", "compaction"),
        "the gateway never shortens a conversation. Let the harness do that",
        ("disabled",),
    ),
)
_REFUSED = {field: refusal for refusal in _REFUSALS for field in refusal.fields}

# Harnesses send these unasked, and some APIs require them, so a refusal would leave few that can be trained.
_SET_BY_THE_RUN = {
    *("model", "temperature", "top_p", "top_k", "seed", "max_tokens", "max_completion_tokens", "max_output_tokens"),
    *("reasoning", "reasoning_effort", "thinking", "verbosity", "text", "output_config"),
}
_NO_EFFECT_ON_THE_REPLY = {
    *("user", "metadata", "client_metadata", "safety_identifier", "session_id", "service_tier", "store", "include"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "prediction"),
    *("stream_options", "max_tool_calls", "speed"),
}
_KNOWN = _REFUSED.keys() | _SET_BY_THE_RUN | _NO_EFFECT_ON_THE_REPLY


def read[T: BaseModel](form: type[T], body: bytes) -> T:
    """Parse a request into `form`, which has the fields that its route honours. Raises InvalidRequestError."""
    try:
        request = form.model_validate(fields := json.loads(body))
    except ValidationError as error:
        detail = error.errors()[0]
        raise InvalidRequestError(f"{'.'.join(map(str, detail['loc'])) or 'body'}: {detail['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not JSON: {error}") from None
    for name in fields.keys() - form.model_fields.keys():
        value = fields[name]
        inner = {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {}
        for path, given in ({name: value} | inner).items():
            if (refusal := _REFUSED.get(path)) and given and given not in refusal.defaults:
                raise InvalidRequestError(f"{path} is not supported: {refusal.reason}")
        if name not in _KNOWN and value is not None:
            _warn_once(name[:80])
    return request


@lru_cache(maxsize=256)
def _warn_once(name: str) -> None:
    """Report a field that no API had when this was written. Refusing it would break a harness at its next release."""
    logger.warning("A request has the field %r, which the gateway does not know. It has no effect.", name)
