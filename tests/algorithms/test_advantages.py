import pytest

from skyrl_agent.algorithms.advantages import grpo_advantages, rloo_advantages


def test_grpo_divides_by_the_sample_standard_deviation():
    assert grpo_advantages([1, 0, 0, 0], norm_by_std=True) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


def test_grpo_without_normalising_subtracts_the_mean():
    assert grpo_advantages([1, 0, 0, 0], norm_by_std=False) == [0.75, -0.25, -0.25, -0.25]


@pytest.mark.parametrize("rewards", [[], [1.0], [0.1] * 3, [0.0] * 8])
def test_equal_rewards_give_exact_zeros(rewards):
    assert grpo_advantages(rewards, norm_by_std=True) == [0.0] * len(rewards)
    assert rloo_advantages(rewards) == [0.0] * len(rewards)


def test_rloo_subtracts_the_mean_of_the_others():
    assert rloo_advantages([1, 0, 0, 0.5]) == pytest.approx([5 / 6, -0.5, -0.5, 1 / 6])
