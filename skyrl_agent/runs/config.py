"""The keys under `trainer` that say how long a run is, and what it stores."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from skyrl_agent.inputs.schema import Section, UserPath

LoggerName = Literal["console", "wandb", "tensorboard", "mlflow"]


def _logger_names(value: Any) -> Any:
    """Check the loggers' names. A list of one stands for its item."""
    given = value if isinstance(value, list | tuple) else [value]
    if wrong := [name for name in given if name not in get_args(LoggerName)]:
        raise ValueError(
            f"{wrong[0]!r} is not a logger. Give one of {', '.join(get_args(LoggerName))}, "
            "or a list such as [console,wandb]."
        )
    names = tuple(dict.fromkeys(given)) or ("console",)
    return names[0] if len(names) == 1 else names


class AsyncConfig(Section):
    enabled: bool = False
    """Go on playing while the trainer works. See [asynchronous training](async.md)."""
    max_staleness_steps: NonNegativeInt = 4
    """No token is trained on more than this many steps after its weights were the newest. 0 is synchronous."""
    num_parallel_generation_workers: PositiveInt | None = None
    """The most groups' worth of episodes in flight, besides `generator.rate_limit`."""

    @property
    def staleness(self) -> int:
        return self.max_staleness_steps if self.enabled else 0


class RunConfig(Section):
    run_name: str = Field(default="run", min_length=1)
    """Names the default `run_dir`, and the run in a logger. By default the recipe's name."""
    project_name: str | None = None
    """The project in a logger. If set, the default `run_dir` is `runs/PROJECT_NAME/RUN_NAME`."""
    seed: int = 42
    """Seeds the order of the tasks and every draw of a token."""
    train_batch_size: PositiveInt = 32
    """Tasks in a step. Each task is played once an epoch, so an epoch's last step may have fewer."""
    epochs: PositiveInt = 1
    """Passes over the training tasks."""
    max_steps: PositiveInt | None = None
    """Stop after this many steps, if the epochs have not ended first."""
    max_prompt_length: PositiveInt | None = None
    """An episode whose first prompt has more tokens than this fails."""
    eval_before_train: bool = True
    """Evaluate on `data.val_data` as step 0."""
    eval_interval: int = 5
    """Evaluate every this many steps, and after the last. 0 or less: never after step 0."""
    eval_batch_size: PositiveInt = 1024
    """Tasks that an evaluation plays at once."""
    ckpt_interval: int = 10
    """Checkpoint every this many steps, and after the last. 0 or less: only after the last."""
    max_ckpts_to_keep: int = 2
    """Keep this many of the newest checkpoints, and the one with the best evaluation. 0 or less keeps all."""
    hf_save_interval: int = -1
    """Export the model every this many steps, and after the last. 0 or less: only after the last."""
    max_exports_to_keep: int = -1
    """Keep this many of the newest exports, and the one with the best evaluation. 0 or less keeps all."""
    ckpt_path: UserPath | None = None
    """Where checkpoints go. By default `RUN_DIR/checkpoints`."""
    export_path: UserPath | None = None
    """Where exports go. By default `RUN_DIR/exports`."""
    log_path: UserPath | None = None
    """The folder for `run.log`. By default `RUN_DIR`."""
    resume_mode: Annotated[Literal["latest", "none", "from_path"], BeforeValidator(lambda v: v or "none")] = "latest"
    """`latest` goes on from the run's newest checkpoint, and `from_path` from `resume_path`. `none` needs a new run."""
    resume_path: UserPath | None = None
    """A checkpoint folder to start from, with `resume_mode=from_path`."""
    allow_changed_tasks: bool = False
    """Resume even though the files of tasks that the run has graded have changed."""
    stall_warning_seconds: PositiveFloat = 600
    """When nothing has finished for this long, say what the run is waiting for."""
    fully_async: AsyncConfig = AsyncConfig()
    logger: Annotated[LoggerName | tuple[LoggerName, ...], BeforeValidator(_logger_names)] = "console"
    """`console`, `wandb`, `tensorboard`, `mlflow`, or a list of these [loggers](loggers.md). The console and
    `metrics.jsonl` are always on."""

    @property
    def loggers(self) -> list[str]:
        """The loggers besides the console."""
        return [name for name in ([self.logger] if isinstance(self.logger, str) else self.logger) if name != "console"]

    @model_validator(mode="after")
    def _resume_keys_agree(self) -> Self:
        if (self.resume_mode == "from_path") != (self.resume_path is not None):
            raise ValueError("resume_mode=from_path and resume_path go together. Set both, or neither.")
        return self
