"""Finds the lines of a test script that need the internet.

It accuses a task, so it errs towards silence. `prepare/downloads.py` rewrites one, and so errs the other way.
"""

import re
from collections.abc import Iterator

from skyrl_agent.integrations.harbor.check.addresses import Variables, is_download

_OPTIONS = r"(?:-\S+ +(?:\S+=\S+ +)?)*"
_FETCHES = re.compile(
    rf"(?<![\w.-])(?:(?:apt(?:-get)?|apk|dnf|yum|conda|mamba|micromamba|gem|cargo) +{_OPTIONS}(?:install|update|add)"
    rf"|(?:npm|pnpm|yarn) +{_OPTIONS}(?:install|add|ci|i)|go +(?:get|mod +download)|pipx +(?:run|install)"
    rf"|(?:poetry|pdm|pipenv|bundle|composer) +{_OPTIONS}(?:install|add|update|sync|lock|require)|cargo +fetch"
    r"|uv +(?:add|sync|(?:tool|python) +(?:install|run)|run\b.* --with)|uvx|npx +(?:-y|--yes))(?![\w./-])"
)
_PIP = re.compile(rf"\bpip[\d.]* +{_OPTIONS}(?:install|download)\b(.*)")
_CLIENT = re.compile(r"\b(curl|wget|git +(clone|fetch|pull)|urlopen|urlretrieve|(requests|httpx)\.(get|post))\b")
_REMOTE = re.compile(r"(\b(https?|ftp|git)://|\bgit@)(?!127\.|0\.0\.0\.0|[\w.-]*\.(localhost|local|test)\b)[\w-]+\.\w")
_OFFLINE = re.compile(r"--(no-index|offline|no-download)\b|\b(UV_OFFLINE|PIP_NO_INDEX)=(1|true)")
_RUNS_OUTPUT = re.compile(
    r"(?<!\|)\| *(sudo +(-\S+ +)*|env +|\w+=\S* +)*(\S*/)?((ba|da|z)?sh\b|tar\b|python[\d.]*( +-( |$)| *$))"
    r"""|(\b(ba|da|z)?sh|\beval|\bsource|^\.) +(-\w+ +)?"?[$<]\( *(curl|wget)\b"""
)
_ONLY_WORDS = re.compile(r"\s*(echo|printf|grep|which|type|command +-v)\b(?!.*(\$\(|`))")
_RUNS_COMMANDS = re.compile(r"\b(subprocess\.\w+|os\.system|check_call|check_output)\(")


def downloading_lines(script: str, *, is_python: bool) -> Iterator[tuple[int, str]]:
    """Each with its number. A request to the task's own server is not a download."""
    uv_is_offline = re.search(r"(?m)^\s*export +UV_OFFLINE=(1|true)", script)
    pip_is_offline = re.search(r"(?m)^\s*export +PIP_NO_INDEX=(1|true)", script)
    number, variables = 1, Variables()
    for lines in re.split(r"(?<!\\)\n", script):
        line = re.sub(r"(^|\s)#.*", "", lines.replace("\\\n", " ")).strip()
        if is_python:
            commands = [re.sub(r"""["',\[\]()]+ *""", " ", line)] if _RUNS_COMMANDS.search(line) else []
            fetches = _requests(line) and not re.search(r"""["'].*\b(curl|wget|git)\b""", line)
        else:
            commands, fetches = re.split(r"&&|[;|]", re.sub(r"""["'][^"']*["']""", _as_one_word, line)), False
        for command in commands:
            variables.learn(command)
            is_offline = uv_is_offline if re.search(r"\buvx? ", command) else pip_is_offline and _PIP.search(command)
            fetches |= not is_offline and _fetches(command, variables, is_run=bool(_RUNS_OUTPUT.search(line)))
        if fetches:
            yield number, " ".join(line.split())
        number += lines.count("\n") + 1


def _as_one_word(quoted: re.Match[str]) -> str:
    return re.sub("[;|&]", " ", quoted[0])


def _requests(command: str) -> bool:
    return bool(_CLIENT.search(command) and _REMOTE.search(command))


def _fetches(command: str, variables: Variables, *, is_run: bool) -> bool:
    if _ONLY_WORDS.match(re.sub(r"^\s*((if|then|else|do|!) +)*", "", command)) or _OFFLINE.search(command):
        return False
    if pip := _PIP.search(command):
        return _pip_fetches(variables.expand(pip[1]).partition(">")[0].removesuffix(" 2").split())
    return _requests(command) or bool(_FETCHES.search(command)) or is_download(command, variables, is_run=is_run)


def _pip_fetches(words: list[str]) -> bool:
    """Even a project on the disk fetches its build tools and its dependencies."""
    if any(word.startswith(("-r", "--requirement")) for word in words):
        return True
    targets = [word.strip("\"'") for word in words if not word.startswith("-")]
    if {"--no-deps", "--no-build-isolation"} <= set(words):
        return not all(re.match(r"[./~]|\$\W?(PWD|pwd|HOME)\b|[\w.-]+/", target) for target in targets)
    return bool(targets) or any(word.startswith(("-e", "--editable")) for word in words)
