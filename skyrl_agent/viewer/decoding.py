"""Turns a token tree back into text, with the run's own tokenizer if this machine has it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from skyrl_agent.locations import expanded
from skyrl_agent.tokens import Segment, TokenTree
from skyrl_agent.viewer.files import Row
from skyrl_agent.viewer.records import Records

_FILE = "tokenizer.json"
_LONGEST_PIECE = 64  # tokens, for a reply of bytes that never make a character


def decoded_tree(stored: list[Row], records: Records) -> Row:
    """An inserted segment is one `text`. A sampled one is `pieces`: a token, or those that share a character."""
    tree = TokenTree(Segment(s["parent"], tuple(s["token_ids"]), s["logprobs"], s["versions"]) for s in stored)
    tokenizer = find_tokenizer(records) if stored else None
    segments = []
    for segment in tree.segments:
        ids = list(segment.token_ids)
        before = list(tree.segments[segment.parent].token_ids[-4:]) if segment.parent >= 0 else []
        shown: Row = {"length": len(ids), "parent": segment.parent}
        if segment.sampled:
            shown["pieces"] = [
                {
                    "text": text,
                    "ids": ids[own],
                    "logprob": sum(segment.logprobs[own]),
                    "version": segment.versions[own][0],
                }
                for text, own in _pieces(tokenizer, before, ids)
            ]
        else:
            shown["text"] = _continuation(tokenizer, before, ids)
        segments.append(shown)
    note = None
    if stored and not tokenizer:
        note = f"These are token ids: no {_FILE} for {records.model} is in the run's exports, the model's folder or "
        note += "the hub's cache on this machine."
    return {"segments": segments, "branches": [tree.path(leaf) for leaf in tree.leaves()], "note": note}


def find_tokenizer(records: Records) -> Tokenizer | None:
    for path in _candidates(records):
        with suppress(Exception):  # which is all that tokenizers raises, for a missing or damaged file
            return _load(path, path.stat().st_mtime_ns)
    return None


@lru_cache(maxsize=1)
def _load(path: Path, _modified_ns: int) -> Tokenizer:
    return Tokenizer.from_file(str(path))


def _candidates(records: Records, *, follows: bool = True) -> Iterator[Path]:
    def places(name: object) -> list[Path]:
        """A relative path is from wherever the run was started, which is usually above its folder."""
        return [base / expanded(str(name)) for base in (*records.path.parents, Path.cwd())] if name else []

    for folder in (records.path / "exports", *places(records.setting("trainer.export_path"))):
        yield from folder.glob(f"global_step_*/{_FILE}")
    for folder in places(records.model):
        yield folder / _FILE
        if follows and any(folder.glob("config.yaml")):  # the model was a checkpoint, or another run
            yield from _candidates(Records(folder), follows=False)
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        if isinstance(cached := try_to_load_from_cache(records.model, _FILE), str):
            yield Path(cached)


def _pieces(tokenizer: Tokenizer | None, before: list[int], ids: list[int]) -> Iterator[tuple[str, slice]]:
    start = 0
    for end in range(1, len(ids) + 1):
        text = _continuation(tokenizer, before, ids[start:end])
        if not text.endswith("\ufffd") or end == len(ids) or end - start == _LONGEST_PIECE:
            yield text, slice(start, end)
            before, start = ids[start:end], end


def _continuation(tokenizer: Tokenizer | None, before: Sequence[int], ids: Sequence[int]) -> str:
    """Some tokenizers drop the space that starts a text, so `ids` are decoded after the tokens `before` them."""
    if tokenizer:
        head = tokenizer.decode(before, skip_special_tokens=False)
        text: str = tokenizer.decode([*before, *ids], skip_special_tokens=False)
        if "\ufffd" in head or not text.startswith(head):
            head, text = "", tokenizer.decode(ids, skip_special_tokens=False)
        if text := text[len(head) :]:
            return text
    return "".join(f"⟨{token_id}⟩" for token_id in ids)
