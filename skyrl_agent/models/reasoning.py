"""Splits a model's reasoning from the rest of its reply."""

import re
from dataclasses import dataclass
from typing import override


@dataclass(frozen=True)
class ReasoningMarks:
    """Reasoning that leads a reply, between two marks."""

    opening: str
    closing: str

    def split(self, text: str, *, is_open: bool = False) -> tuple[str | None, str]:
        """Return the reasoning, if there is any, and what follows. `is_open` says that the prompt has opened it."""
        thoughts = []
        while is_open or text.lstrip().startswith(self.opening):
            thought, _, text = text.lstrip().removeprefix(self.opening).partition(self.closing)
            thoughts.append(thought.strip("\n"))
            text, is_open = text.lstrip("\n"), False
        return "\n".join(filter(None, thoughts)) if thoughts else None, text


class HarmonyChannels(ReasoningMarks):
    """gpt-oss's replies, which are a series of messages. Those on the analysis channel are reasoning."""

    @override
    def split(self, text: str, *, is_open: bool = False) -> tuple[str | None, str]:
        thoughts, rest = [], []
        for message in re.split(r"<\|end\|>|<\|call\|>", text):
            header, has_body, body = message.partition("<|message|>")
            if not has_body:  # bare text, or a header that was cut short
                body = "" if re.match(r"<\|start\|>|<\|channel\|>| to=", header) else header
                rest.append(body)
            elif recipient := re.search(r"to=functions\.[^\s<]+", header):
                rest.append(f"{recipient[0]}<|message|>{body}")
            elif "<|channel|>analysis" in header:
                thoughts.append(body)
            else:
                rest.append(body)
        return "\n".join(thoughts) if thoughts else None, "\n".join(filter(None, rest))


THINK = ReasoningMarks("<think>", "</think>")
MISTRAL_THINK = ReasoningMarks("[THINK]", "[/THINK]")
HARMONY = HarmonyChannels("<|channel|>analysis<|message|>", "<|end|>")
