"""What training makes of a reward. Stored rewards and scores are never shaped."""

from skyrl_agent.algorithms.config import AlgorithmConfig
from skyrl_agent.algorithms.custom import custom_reward
from skyrl_agent.episode import Episode
from skyrl_agent.tokens import TokenTree


def shaped_reward(episode: Episode, config: AlgorithmConfig, max_reply_tokens: int | None) -> float:
    assert episode.reward is not None
    reward = custom_reward(episode.reward, episode, config) if config.reward_shaping else episode.reward
    return reward - overlong_penalty(episode.tree, config, max_reply_tokens)


def overlong_penalty(tree: TokenTree, config: AlgorithmConfig, max_reply_tokens: int | None) -> float:
    """DAPO's soft penalty. Of several replies, the one that came nearest to its limit counts."""
    if not (buffer := config.overlong_buffer):
        return 0.0
    spare = buffer
    for before, reply in zip(tree.prompt_lengths(), tree.replies(), strict=True):
        limit = min(max_reply_tokens or config.max_seq_len, config.max_seq_len - before)
        spare = min(spare, max(0, limit - len(reply.token_ids)))
    factor = config.overlong_buffer_penalty_factor
    return (1.0 if factor is None else factor) * (buffer - spare) / buffer
