"""Finds, before any model is loaded, what would make episodes fail."""

import asyncio
import logging
import re
from collections.abc import Sequence

from harbor.environments.definition import should_use_prebuilt_docker_image
from harbor.models.task.config import NetworkMode, VerifierEnvironmentMode
from harbor.models.trial.config import VerifierConfig
from harbor.trial.network_policy import resolve_trial_network_plan

from skyrl_agent.episode import Task
from skyrl_agent.errors import RunError, UserError
from skyrl_agent.integrations.harbor.dataset import refusal
from skyrl_agent.integrations.harbor.grading.rewards import fault_of
from skyrl_agent.integrations.harbor.loading import LoadedTask, load_task
from skyrl_agent.integrations.harbor.sandboxes.contents import ContentKeys
from skyrl_agent.integrations.harbor.sandboxes.local.dockerfile import check_definition
from skyrl_agent.integrations.harbor.settings import HarborSettings
from skyrl_agent.integrations.harbor.trials import Trials, closed_endpoint
from skyrl_agent.rollout.environment import ProviderBusyError

logger = logging.getLogger(__name__)

_MAX_PROBES = 4  # each costs a sandbox; a fault in another image shows in its first episode


async def preflight(
    tasks: Sequence[Task], settings: HarborSettings, trials: Trials, quota: int | None
) -> dict[str, str]:
    """Returns a name for each task's image, by the task's id. `quota` is how many the provider keeps."""
    needs_network = trials.harness.is_inside and not settings.has_route
    problems = []
    images = {}
    keys = ContentKeys()
    probes: dict[str, Task] = {}
    sound: set[tuple[str, str | None]] = set()
    for task in tasks:
        assert task.path
        await asyncio.sleep(0)  # so that Ctrl-C need not wait for a large dataset
        try:
            async with trials.copies.usable(task.path) as folder:
                loaded = load_task(folder)
                if needs_network:
                    _require_network(loaded, settings)
                image = images[task.id] = _image(loaded, settings, keys)
                definition = (image, loaded.config.environment.docker_image)
                if definition not in sound or image == definition[1]:
                    if settings.local:
                        check_definition(loaded.paths.environment_dir, loaded.config.environment.docker_image)
                    probes.setdefault(_base_image(loaded), task)
                    sound.add(definition)
        except UserError as error:
            problems.append(trials.copies.as_saved(str(error), task.path))
    if problems:
        raise refusal(problems)
    count = len(set(images.values()))
    logger.info("%d tasks need %d distinct images", len(tasks), count)
    if quota is not None and count > quota:
        logger.warning(
            "The tasks need %d distinct images, and a %s account usually keeps %d. Ask for a higher quota, or let "
            "tasks share an image. `skyrl-agent sandboxes images` lists those that it holds.",
            count,
            settings.sandbox_type,
            quota,
        )
    for task in list(probes.values())[:_MAX_PROBES]:
        await _probe(task, trials)
    return images


def _require_network(task: LoadedTask, settings: HarborSettings) -> None:
    trial, shared = settings.trial, VerifierEnvironmentMode.SHARED
    for step in task.config.steps or (None,):
        plan = resolve_trial_network_plan(
            task.config, trial.agent, trial.environment, trial.verifier, step, verifier_mode=shared
        )
        if plan.agent_phase.network_mode is NetworkMode.NO_NETWORK:
            raise UserError(
                f"{task.paths.config_path}: its network is off, so an agent inside could not reach "
                'generator.gateway.public_url. Set network_mode = "allowlist" with that host in allowed_hosts, or use '
                "a local or Docker sandbox."
            )


def _image(task: LoadedTask, settings: HarborSettings, keys: ContentKeys) -> str:
    folder, name = task.paths.environment_dir, task.config.environment.docker_image
    force_build = settings.trial.environment.force_build
    if name and should_use_prebuilt_docker_image(folder, docker_image=name, force_build=force_build):
        return name
    try:
        return keys.of(folder)
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}. Make the task's files readable.") from None


def _base_image(task: LoadedTask) -> str:
    dockerfile = task.paths.environment_dir / "Dockerfile"
    text = dockerfile.read_text(errors="replace") if dockerfile.is_file() else ""
    return task.config.environment.docker_image or " ".join(re.findall(r"(?im)^\s*FROM\s+(.*)", text))


async def _probe(task: Task, trials: Trials) -> None:
    """Start the task's sandbox, and set the harness and the grader up in it, with no model."""
    try:
        async with trials.run(task, closed_endpoint(), verifier=VerifierConfig(disable=True)) as probe:
            fault = probe.trial.result.exception_info and probe.redact(fault_of(probe.trial))
    except ProviderBusyError as error:
        raise RunError(f"{error}\nSee what holds the quota with `skyrl-agent sandboxes list`.") from None
    except (OSError, ValueError, RuntimeError, ImportError, TypeError) as error:
        # Harbor refuses the task or the sandbox outright, or a user's own agent does not take Harbor's arguments.
        fault = str(error)
    if fault:
        raise UserError(f"task {task.name} cannot start: {fault}")
