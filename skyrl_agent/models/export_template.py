"""Builds the chat template that gives an exported model the context that it was trained in.

The gateway keeps each reply as it was sampled, passes the run's variables, and may describe tools as text. A model's
own template does none of that, so it is wrapped in the macros that the gateway itself renders with.
"""

import json
from typing import Any

from skyrl_agent.episode import Message
from skyrl_agent.models.chat_template import ChatTemplate
from skyrl_agent.models.derivation import RENDER_ERRORS
from skyrl_agent.models.renderer import jinja_file

_MARK = "skyrl0reply0mark"  # fixed, so that equal runs export equal files
_PLAIN_CHAT: list[Message] = [
    {"role": role, "content": f" {role} {index}\n"}
    for index, role in enumerate(("system", "user", "assistant", "user", "assistant", "user", "user", "system"))
]


def template_as_trained(template: ChatTemplate, *, keep_reasoning: bool, uses_tools: bool) -> str:
    """Wrap the model's template to give the context of training. One that already does is left unchanged."""
    renderer, form = template.renderer, template.form
    reasons = form.starts["user"].reasons or form.starts["user"].opening is None
    note = json.dumps([renderer.variables, keep_reasoning if reasons else None]).replace("#", r"\u0023")
    settings = {"chat_format": form.values | {"mark": _MARK}, "keep_reasoning": keep_reasoning}
    assignments = [
        *(f"{name} = {name} if {name} is defined else {_literal(value)}" for name, value in renderer.variables.items()),
        *(f"{name} = {_literal(value)}" for name, value in settings.items()),
    ]
    before = f"{{# with {note} #}}" + "".join(f"{{%- set {assignment} -%}}\n" for assignment in assignments)
    wrapped = renderer.wrapped(before, jinja_file("export.jinja"))
    own: str = renderer.tokenizer.get_chat_template()
    is_needed = renderer.variables or reasons or uses_tools or _rendered(template, wrapped) != _rendered(template, own)
    return wrapped if is_needed else own


def _rendered(template: ChatTemplate, source: str) -> str | None:
    options = {"chat_template": source, "add_generation_prompt": True, "tokenize": False}
    try:
        return str(template.renderer.tokenizer.apply_chat_template(_PLAIN_CHAT, **options))
    except RENDER_ERRORS:
        return None


def _literal(value: Any) -> str:
    """Write `value` as a Jinja literal."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
