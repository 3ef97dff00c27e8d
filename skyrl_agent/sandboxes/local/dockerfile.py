"""Reads a task's Dockerfile: the images that it names, and the steps that the host stand-in can take.

buildah builds the file's own text. Only the host stand-in, which is no image, is built from what is read here.
"""

import io
import json
import platform
import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dockerfile_parse import DockerfileParser

from skyrl_agent.errors import UserError
from skyrl_agent.sandboxes.local.programs import USE_DOCKER
from skyrl_agent.sandboxes.local.users import is_root
from skyrl_agent.sandboxes.protocol import OPTIONS_KEY

HOST = "host"
USE_AN_IMAGE = (
    f"Take `host` out of {OPTIONS_KEY}.stand_ins, so that the task's own image is pulled and built, or put the path of "
    "a root folder or tar in its place"
)
_ON_HOST = ("FROM", "ARG", "ENV", "WORKDIR", "COPY", "RUN", "SHELL", "USER")
# These change nothing that a trial can see. Harbor replaces CMD with a command that sleeps.
_WITHOUT_EFFECT = ("CMD", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "ONBUILD", "STOPSIGNAL", "VOLUME")
_KNOWN = (*_ON_HOST, *_WITHOUT_EFFECT, "ADD", "ENTRYPOINT")
_FLAGS_ON_HOST = {"COPY": ("chmod", "chown", "link"), "FROM": ("platform",)}
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml")
_VARIABLE = r"\$\w+|\$\{(?:[^{}]|\{[^{}]*\})*\}"
_QUOTES = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_WORD = re.compile(rf"(?:\\.|{_QUOTES}|{_VARIABLE}|\S)+")
_OUTSIDE_QUOTES = re.compile(rf"""\\.|{_QUOTES}|{_VARIABLE}|['"]|\$\{{""")
_INSIDE_QUOTES = re.compile(rf"""\\["$\\]|{_VARIABLE}""")
_ARITHMETIC = re.compile(r"\$\(\(.*?\)\)")
_HEREDOC = re.compile(r"\d*<<(-?)([^<]+)")


@dataclass(frozen=True)
class Instruction:
    file: Path
    line: int
    name: str
    text: str  # what follows the name and the flags
    flags: list[tuple[str, str]] = field(default_factory=list)
    has_heredoc: bool = False

    def error(self, problem: str) -> UserError:
        words = [self.name, *(f"--{name}={value}".rstrip("=") for name, value in self.flags), self.text]
        shown = " ".join(" ".join(words).split())
        return UserError(f"{self.file}:{self.line}: `{shown[:100]}{'...' * (len(shown) > 100)}`: {problem}")

    def json_form(self) -> list[str] | None:
        try:
            words = json.loads(self.text)
        except ValueError:
            return None
        return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else None


@dataclass(frozen=True)
class Dockerfile:
    path: Path
    text: str
    global_args: dict[str, str]  # those declared above FROM
    stages: list[list[Instruction]]  # each starts with its FROM
    images: list[str]
    """Those that the last stage needs, as it and the stages that it uses name them."""
    base: str
    """The image that the last stage comes from."""

    @property
    def text_with_plain_bases(self) -> str:
        """The text with each FROM's variables filled in. buildah replaces a base only if its name is spelt out."""
        lines = self.text.split("\n")
        for step, *_ in self.stages:
            if "$" in (base := split(step.text)[0]):
                name = expand(base, _platform_args() | self.global_args)
                lines[step.line - 1] = lines[step.line - 1].replace(f" {base}", f" {name}", 1)
        return "\n".join(lines)

    @property
    def needs_buildkit(self) -> bool:
        """Whether Docker's classic builder would refuse it, or would build something else."""
        steps = [step for stage in self.stages for step in stage]
        flags = {name for step in steps if step.name != "HEALTHCHECK" for name, _ in step.flags}
        return (
            any(step.has_heredoc for step in steps)
            or not flags <= {"chown", "from", "platform"}
            or any(name in self.text for name in _platform_args())
            or self.path.with_name(f"{self.path.name}.dockerignore").exists()
        )

    @property
    def opening(self) -> list[tuple[str, str]]:
        """The steps up to the first RUN, which is most often the slow one that many tasks share."""
        steps = [(step.name, step.text) for step in self.stages[0]]
        return steps[: next((index + 1 for index, (name, _) in enumerate(steps) if name == "RUN"), None)]


def stand_in_for(name: str, stand_ins: Mapping[str, str]) -> str | None:
    return stand_ins.get(name, stand_ins.get("*"))


def builds_on_stand_in(environment_dir: Path, docker_image: str, stand_ins: Mapping[str, str]) -> bool:
    """Whether a prebuilt image's stand-in is a mere base, which lacks what the task's Dockerfile put in that image.

    An image or a root that is given for this very name is taken to be the prebuilt image itself.
    """
    is_base = stand_in_for(docker_image, stand_ins) == HOST or (docker_image not in stand_ins and "*" in stand_ins)
    return is_base and (environment_dir / "Dockerfile").exists()


def check_definition(
    environment_dir: Path, docker_image: str | None, stand_ins: Mapping[str, str] | None = None
) -> None:
    """Raise a UserError if the local sandbox cannot make this environment. Nothing is run."""
    stand_ins = stand_ins or {}
    for name in _COMPOSE_FILES:
        if (environment_dir / name).exists():
            raise UserError(
                f"{environment_dir / name}: the local sandbox cannot run compose files. Use Docker: {USE_DOCKER}."
            )
    # Harbor prefers a prebuilt image to the Dockerfile.
    if not docker_image or builds_on_stand_in(environment_dir, docker_image, stand_ins):
        dockerfile = read_dockerfile(environment_dir / "Dockerfile")
        names = [docker_image if docker_image and name == dockerfile.base else name for name in dockerfile.images]
        if any(stand_in_for(name, stand_ins) == HOST for name in names):
            steps_on_host(dockerfile)


def read_dockerfile(path: Path) -> Dockerfile:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Add it, or set docker_image under [environment] in task.toml.") from None
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path}: cannot read it as UTF-8 text: {error}.") from None
    global_args: dict[str, str] = {}
    stages: list[list[Instruction]] = []
    # By a stage's number and by its name: the images that it needs, its base first.
    needs: dict[str, list[str]] = {}
    for step in _instructions(path, text):
        try:
            if step.name not in _KNOWN:
                raise ValueError(f"there is no instruction {step.name}")
            if not step.text:
                raise ValueError("it needs an argument")
            variables = _platform_args() | global_args
            if step.name == "FROM":
                base, *alias = split(step.text)
                if not (base := expand(base, variables)):
                    raise ValueError("name a base image")
                images = list(needs.get(base.lower(), [base]))
                needs |= dict.fromkeys([str(len(stages)), *(name.lower() for name in alias[1:])], images)
                stages.append([step])
            elif stages:
                stages[-1].append(step)
                for name in _sources(step):
                    name = expand(name, variables)
                    needs[str(len(stages) - 1)].extend(list(needs.get(name.lower(), [name])))
            elif step.name == "ARG":
                declared = assignments(step.text, variables)
                global_args |= {name: value for name, value in declared.items() if value is not None}
            else:
                raise ValueError("only ARG may come before FROM")
        except ValueError as error:
            raise step.error(f"{error}.") from None
    if not stages:
        raise UserError(f"{path}: there is no FROM line. Add one, such as `FROM debian:bookworm-slim`.")
    images = needs[str(len(stages) - 1)]
    if images == ["scratch"] and not any(step.name in ("COPY", "ADD") for stage in stages for step in stage):
        raise stages[-1][0].error("an empty image cannot run bash. Name a base image that has it.")
    text = _with_lower_case_stages(text, stages, needs.keys())
    return Dockerfile(path, text, global_args, stages, sorted(set(images) - {"scratch", ""}), images[0])


def _with_lower_case_stages(text: str, stages: list[list[Instruction]], names: Container[str]) -> str:
    """Docker takes a stage's name in any case, and buildah only as it was declared."""
    lines = text.split("\n")
    for step in (step for stage in stages for step in stage):
        pattern = r"(?<=\s)[\w.-]+(?!\S)" if step.name == "FROM" else r"(?<=[-=,]from=)[\w.-]+"
        if step.name == "FROM" or _sources(step):
            line = lines[step.line - 1]
            lines[step.line - 1] = re.sub(pattern, lambda m: m[0].lower() if m[0].lower() in names else m[0], line)
    return "\n".join(lines)


def _platform_args() -> dict[str, str]:
    arch = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    values = {"OS": "linux", "ARCH": arch, "PLATFORM": f"linux/{arch}"}
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}


def _sources(step: Instruction) -> list[str]:
    """The stages and images that a step takes files from."""
    options = [option for name, value in step.flags if name == "mount" for option in value.split(",")]
    mounted = [option.removeprefix("from=") for option in options if option.startswith("from=")]
    return [*(value for name, value in step.flags if name == "from"), *mounted]


def _instructions(path: Path, content: str) -> list[Instruction]:
    instructions: list[Instruction] = []
    # The parser drops a last instruction that ends in a backslash, unless a line follows.
    lines = f"{content}\n \n".split("\n")
    while True:
        entries = DockerfileParser(fileobj=io.BytesIO("\n".join(lines).encode())).structure
        for entry in [entry for entry in entries if entry["instruction"] != "COMMENT"][len(instructions) :]:
            name, text, flags = entry["instruction"], entry["value"].strip(), []
            while flag := re.match(r"--([\w-]+)(?:=(\S*))?\s*", text):
                flags.append((flag[1], flag[2] or ""))
                text = text[flag.end() :]
            joined = re.sub(r"(<<-?)\s+", r"\1", _ARITHMETIC.sub("", text))
            words = split(joined) if name in ("RUN", "COPY", "ADD") and "<<" in text else []
            heredocs = [match for match in map(_HEREDOC.fullmatch, words) if match]
            instructions.append(Instruction(path, entry["startline"] + 1, name, text, flags, bool(heredocs)))
            if heredocs:  # the parser knows none, so it reads on once their lines are blank
                _blank_heredocs(instructions[-1], heredocs, lines, entry["endline"] + 1)
                break
        else:
            return instructions


def _blank_heredocs(step: Instruction, heredocs: list[re.Match[str]], lines: list[str], start: int) -> None:
    for heredoc in heredocs:
        end, indent = re.sub(r"""["'\\]""", "", heredoc[2]), "\t" if heredoc[1] else ""
        stop = next((number for number in range(start, len(lines)) if lines[number].lstrip(indent) == end), None)
        if stop is None:
            raise step.error(f"its here-document never ends. Add a line that holds only {end}.")
        lines[start : stop + 1] = [""] * (stop + 1 - start)


def steps_on_host(dockerfile: Dockerfile) -> list[Instruction]:
    """The steps to take on the host stand-in. Raises a UserError for one that needs buildah, and so a real image."""
    if len(dockerfile.stages) > 1:
        raise _needs_image(dockerfile.stages[1][0], "a second build stage")
    if re.match(r"(#.*\n)*?#\s*escape\s*=\s*`", dockerfile.text, re.IGNORECASE):
        raise _needs_image(dockerfile.stages[0][0], "the `escape` directive")
    steps = [step for step in dockerfile.stages[0] if step.name not in _WITHOUT_EFFECT]
    for step in steps:
        try:
            _check_on_host(step)
        except ValueError as error:
            raise step.error(f"{error}.") from None
    return steps[1:]


def _check_on_host(step: Instruction) -> None:
    name, text = step.name, step.text
    if name not in _ON_HOST:
        raise _needs_image(step, name)
    for flag, value in step.flags:
        if flag not in _FLAGS_ON_HOST.get(name, ()) or (flag == "chown" and not is_root(value)):
            raise _needs_image(step, f"{name} --{flag}")
        if flag == "chmod" and not re.fullmatch("0?[0-7]{3}", value):
            raise _needs_image(step, "a --chmod that is not three octal digits")
    if step.has_heredoc:
        raise _needs_image(step, "a here-document")
    if name == "SHELL" and not step.json_form():
        raise ValueError('write it as a JSON list, such as ["/bin/bash", "-c"]')
    if name == "COPY" and len(step.json_form() or split(text)) < 2:
        raise ValueError("it needs a source and a destination")
    if name == "ENV" and len(split(text)) == 1 and "=" not in text:
        raise ValueError("write it as NAME=value")
    if name in ("ARG", "ENV", "WORKDIR", "COPY", "USER"):
        expand(text, {})


def _needs_image(step: Instruction, what: str) -> UserError:
    return step.error(f"the `host` stand-in cannot honour {what}. {USE_AN_IMAGE}.")


def split(text: str) -> list[str]:
    """The words of `text`, still with their quotes."""
    return _WORD.findall(text)


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Fill in the variables and remove the quotes. Bad syntax is a ValueError."""

    def replace(match: re.Match[str]) -> str:
        token = match[0]
        if token in ("'", '"', "${"):
            raise ValueError(f"a {token} is never closed")
        if token[0] == "\\":
            return token[1]
        if token[0] == "'":
            return token[1:-1]
        if token[0] == '"':
            return _INSIDE_QUOTES.sub(replace, token[1:-1])
        return _value(token, variables)

    return _OUTSIDE_QUOTES.sub(replace, text)


def assignments(text: str, variables: Mapping[str, str]) -> dict[str, str | None]:
    """Read `A=1 B="two words" C`. A name with no `=` gets None."""
    pairs = (word.partition("=") for word in split(text))
    return {expand(name, variables): expand(value, variables) if equals else None for name, equals, value in pairs}


def _value(token: str, variables: Mapping[str, str]) -> str:
    match = re.fullmatch(r"\$(\w+)|\$\{(\w+)(?:(:?)([-+])(.*))?\}", token)
    if match is None:
        raise ValueError(f"the local sandbox cannot honour {token}; use $NAME, ${{NAME:-word}} or ${{NAME:+word}}")
    name, colon, operator, word = match[1] or match[2], match[3], match[4], match[5]
    value = variables.get(name, "")
    is_set = bool(value) if colon else name in variables
    if operator == "+":
        return expand(word, variables) if is_set else ""
    return expand(word, variables) if operator and not is_set else value
