"""Tells one of Harbor's agents where its model is, in the ways that it reads."""

from typing import Any
from urllib.parse import urlsplit

from harbor.agents.base import BaseAgent
from harbor.models.model_api_format import ModelApiFormat

from skyrl_agent.gateway.endpoint import Endpoint

FORMATS = (ModelApiFormat.OPENAI_CHAT_COMPLETIONS, ModelApiFormat.OPENAI_RESPONSES, ModelApiFormat.ANTHROPIC_MESSAGES)
"""Those that the gateway speaks."""

# The gateway reads no key. Harbor blanks this text in all of a trial's files, so it must not be an ordinary word.
_KEY = "sk-the-address-is-the-secret"
_SETTINGS = {
    "API_TIMEOUT_MS": "86400000",  # Claude Code's: the agent's clock decides how long a call may take
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or litellm first tries to download its price list
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
}
_SPEAK_RESPONSES_UNASKED = {"opencode"}  # Harbor's way to make it speak chat completions crashes it


def public_address(public_url: str, endpoint: Endpoint) -> str:
    return public_url + urlsplit(endpoint.base_url).path


def variables(address: str, model: str) -> dict[str, str]:
    return {
        "OPENAI_BASE_URL": address,
        "OPENAI_API_BASE": address,
        "OPENAI_API_KEY": _KEY,
        "OPENAI_MODEL": model,
        "ANTHROPIC_BASE_URL": address.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": _KEY,
        "ANTHROPIC_MODEL": model,
    }


def formats_of(agent: type[BaseAgent]) -> list[ModelApiFormat]:
    """Those that Harbor can point at an address of ours. An agent that lists none speaks its provider's."""
    if agent.MODEL_CONNECTION is None or not agent.capabilities.base_url:
        return []
    listed = agent.MODEL_CONNECTION.supported_api_formats
    return [each for each in FORMATS if not listed or each in listed]


def connection(
    agent: type[BaseAgent], address: str, model: str, chosen: ModelApiFormat | None, env: dict[str, str]
) -> dict[str, Any]:
    """The fields of Harbor's AgentConfig. `chosen` and `env` are the user's."""
    fields = {"model_name": model, "model_api_format": None, "env": _SETTINGS | env | variables(address, model)}
    if not (formats := formats_of(agent)):
        return fields
    assert agent.MODEL_CONNECTION
    form = chosen or formats[0]
    is_anthropic = form is ModelApiFormat.ANTHROPIC_MESSAGES
    is_listed = agent.MODEL_CONNECTION.supported_api_formats and agent.name() not in _SPEAK_RESPONSES_UNASKED
    return fields | {
        "model_name": f"{'anthropic' if is_anthropic else 'openai'}/{model}",
        "base_url": address.removesuffix("/v1") if is_anthropic else address,
        "model_api_format": form if is_listed else chosen,
    }
