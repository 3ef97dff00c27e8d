"""A reply in the form that Terminus-2 asks a model for."""

import json
from collections.abc import Sequence


def terminus_reply(
    analysis: str, plan: str, commands: Sequence[tuple[str, float]], *, is_complete: bool, parser: str = "json"
) -> str:
    """Each command is its keystrokes, and the seconds to wait after them."""
    if parser == "xml":
        typed = "".join(f'<keystrokes duration="{seconds}">{keys}</keystrokes>\n' for keys, seconds in commands)
        return (
            f"<response>\n<analysis>\n{analysis}\n</analysis>\n<plan>\n{plan}\n</plan>\n<commands>\n{typed}</commands>\n"
            f"<task_complete>{str(is_complete).lower()}</task_complete>\n</response>"
        )
    listed = [{"keystrokes": keys, "duration": seconds} for keys, seconds in commands]
    reply = {"analysis": analysis, "plan": plan, "commands": listed, "task_complete": is_complete}
    return json.dumps(reply, ensure_ascii=False)
