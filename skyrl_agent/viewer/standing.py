"""Whether an episode's sampled tokens were trained, and if not, why. It follows the rules of `trainer/batch.py`."""

from skyrl_agent.episode import Limit
from skyrl_agent.viewer.files import Row
from skyrl_agent.viewer.records import Records

_OTHER_SIGNALS = (
    "trainer.algorithm.overlong_buffer_len",
    "trainer.algorithm.overlong_buffer_penalty_factor",
    "trainer.algorithm.reward_shaping",
    "trainer.teacher.model.path",
    "trainer.teacher.url",
)


def why_untrained(episode: Row, group: list[Row], records: Records) -> str | None:
    if episode["phase"] == "eval":
        return "Not trained: it is an evaluation."
    if episode["reward"] is None:
        return "Not trained: it failed, so it has no reward."
    if episode["filtered"]:
        return "Not trained: dynamic sampling filtered out its group."
    if episode["limit"] == Limit.CONTEXT and records.setting("generator.apply_overlong_filtering"):
        return "Not trained: it ran out of context, so overlong filtering masked it."
    if episode["calls"] == 0:
        return "Not trained: the model sampled nothing."
    if episode["in_journal"] or all(row["step"] < episode["step"] for row in records.metrics):
        return "Not trained yet: its step has not been taken."
    if len({other["reward"] for other in group} - {None}) == 1 and _learns_only_from_differences(records):
        return "Not trained: its group's rewards are all equal, so it has no advantage."
    return None


def _learns_only_from_differences(records: Records) -> bool:
    has_baseline = records.setting("trainer.algorithm.advantage_estimator") in (None, "grpo", "rloo")
    has_custom_loss = not {":", "."}.isdisjoint(str(records.setting("trainer.algorithm.policy_loss_type")))
    has_kl = records.setting("trainer.algorithm.use_kl_loss") and records.setting("trainer.algorithm.kl_loss_coef") != 0
    return has_baseline and not (has_custom_loss or has_kl or any(map(records.setting, _OTHER_SIGNALS)))
