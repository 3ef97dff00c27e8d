"""A turn's work grows with its new text."""

from skyrl_agent.gateway import history
from skyrl_agent.models.chat_template import ChatTemplate
from tests.gateway.test_session import TOOLS, assistant, opened, user


async def test_a_late_turn_normalizes_and_encodes_no_more_than_an_early_one(monkeypatch):
    session, engine = opened(["a reply"], max_seq_len=10**5)
    work, normalized, encode = [], history.normalized, ChatTemplate._encode
    monkeypatch.setattr(history, "normalized", lambda message: (work[-1].append(message), normalized(message))[1])
    monkeypatch.setattr(ChatTemplate, "_encode", lambda self, text: (work[-1].append(text), encode(self, text))[1])
    messages = []
    for _ in range(50):
        work.append([])
        messages.append(user("some output"))
        messages.append((await session.reply(messages)).message)
    assert work[-1] == work[1] and len(work[1]) == 3
    assert engine.prompts()[-1] == engine.tokenizer.apply_chat_template(
        messages[:-1], tokenize=False, add_generation_prompt=True
    )


async def test_a_message_that_is_changed_in_place_or_new_tools_are_noticed():
    session, engine = opened(["a reply"])
    messages = [user("first"), assistant("a reply"), user("more")]
    await session.reply(messages[:1])
    messages[0]["content"] = "second"
    await session.reply(messages)
    await session.reply(messages, TOOLS)
    assert [("second" in text, "bash" in text) for text in engine.prompts()] == [(0, 0), (1, 0), (1, 1)]
