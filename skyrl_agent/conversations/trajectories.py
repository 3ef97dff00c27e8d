"""Harbor's trajectory files, as the conversations that the model had."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from skyrl_agent.conversations.conversation import Conversation
from skyrl_agent.conversations.rows import parsed
from skyrl_agent.conversations.terminus import terminus_reply
from skyrl_agent.episode import Message
from skyrl_agent.errors import UserError

_TYPING, _FINISHING = "bash_command", "mark_task_complete"


def conversation_of_trajectory(path: Path, trajectory: dict[str, Any]) -> Conversation:
    try:
        agent = trajectory["agent"]
        parser = (agent.get("extra") or {}).get("parser", "json") if agent["name"] == "terminus-2" else None
        messages: list[Message] = []
        for step in trajectory["steps"]:
            if "context_management" in (step.get("extra") or {}):  # what the model saw next is not in this file
                break
            messages += _messages(step, parser)
        own = trajectory.get("extra") or {}
        is_graded, reward = _trial_reward(path, own)
        messages = messages if is_graded and not own.get("tampering") else []
        tools = agent.get("tool_definitions") or ()
        return Conversation.of(str(path), messages, tools, reward=reward, task_id=own.get("task_id"))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{path}: is not a Harbor trajectory ({error!r}). Restore it, or move it away.") from None


def _messages(step: dict[str, Any], parser: str | None) -> list[Message]:
    if step["source"] != "agent":
        return [{"role": step["source"], "content": step["message"]}]
    reply: Message = {
        "role": "assistant",
        "content": step["message"],
        "reasoning_content": step.get("reasoning_content"),
        "weight": int(not step.get("is_copied_context") and step.get("llm_call_count") != 0),
    }
    calls = step.get("tool_calls") or []
    results = [result for result in (step.get("observation") or {}).get("results", ()) if "content" in result]
    if parser:
        if calls or step["message"].startswith(("Analysis: ", "Plan: ")):
            reply["content"] = _as_written(step["message"], calls, parser)
        return [reply, *({"role": "user", "content": result["content"]} for result in results)]
    reply["tool_calls"] = [
        {"id": call["tool_call_id"], "function": {"name": call["function_name"], "arguments": call["arguments"]}}
        for call in calls
    ]
    role = "tool" if calls else "user"
    return [reply, *({"role": role, "content": r["content"], "tool_call_id": r.get("source_call_id")} for r in results)]


def _as_written(message: str, calls: list[dict[str, Any]], parser: str) -> str:
    """Terminus-2 stores a reply taken apart, unless it was asked for `raw_content`."""
    analysis, _, plan = f"\n{message}".partition("\nPlan: ")
    typed = [call["arguments"] for call in calls if call["function_name"] == _TYPING]
    return terminus_reply(
        analysis.removeprefix("\n").removeprefix("Analysis: "),
        plan,
        [(command["keystrokes"], command["duration"]) for command in typed],
        is_complete=any(call["function_name"] == _FINISHING for call in calls),
        parser=parser,
    )


def _trial_reward(path: Path, own: dict[str, Any]) -> tuple[bool, float | None]:
    """False for a trial that has a result and no reward. A trajectory on its own may have neither."""
    if "reward" in own:
        return own["reward"] is not None, own["reward"] and float(own["reward"])
    with suppress(FileNotFoundError):
        file = path.absolute().parent.parent / "result.json"
        rewards = (parsed(str(file), file.read_bytes()).get("verifier_result") or {}).get("rewards") or {}
        reward = rewards.get("reward", next(iter(rewards.values())) if len(rewards) == 1 else None)
        return reward is not None, reward and float(reward)
    return True, None
