import random

import numpy as np
import pytest
import torch

from skyrl_agent.inference.embedded.attention import AttentionPlan, QuerySpan

CAPACITY, KEY_HEADS, HEADS, WIDTH = 4000, 2, 6, 8


def forest(draw, *, scattered):
    """Sequences of slots that branch off each other anywhere: at the root, at the very end, or not at all."""
    free = draw.sample(range(CAPACITY), CAPACITY) if scattered else list(range(CAPACITY))
    fresh = iter(free)
    sequences = [[next(fresh) for _ in range(400)]]
    for _ in range(15):
        parent = draw.choice(sequences)
        kept = draw.choice([0, len(parent), len(parent), draw.randint(1, len(parent))])
        sequences.append(parent[:kept] + [next(fresh) for _ in range(draw.choice([0, 1, 9, 200]) or int(not kept))])
    return sequences


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["sparse where it can be", "as on a GPU"])
@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, None), (3, 5), (4, 300)])
def test_each_query_attends_to_its_own_past_and_reads_no_other_slot(seed, window, dtype, scattered):
    draw, spans, pasts = random.Random(seed), [], []
    sequences = forest(draw, scattered=scattered)
    for slots in sequences:
        queries = min(len(slots), draw.choice([1, 1, 1, 7]))
        spans.append(QuerySpan(np.array(slots), queries, first_row=len(pasts)))
        pasts += [slots[: end + 1] for end in range(len(slots) - queries, len(slots))]
    torch.manual_seed(seed)
    states = torch.randn(2, KEY_HEADS, CAPACITY, WIDTH, dtype=dtype)
    query, written = torch.randn(len(pasts), HEADS, WIDTH, dtype=dtype), [past[-1] for past in pasts]
    cached = sorted({slot for slots in sequences for slot in slots} - set(written))
    pool = torch.full((1, *states.shape), torch.nan, dtype=dtype)
    pool[0][:, :, cached] = states[:, :, cached]

    step = AttentionPlan(pool, spans, HEADS // KEY_HEADS)
    sinks = torch.randn(HEADS, dtype=dtype) + 3 if seed > 1 else None
    output = step.attend(0, query, *states[:, :, written].transpose(1, 2), 0.5, window, sinks)

    keys, values = states.repeat_interleave(HEADS // KEY_HEADS, dim=1)
    for row, past in enumerate(pasts):
        seen = past[-(window or CAPACITY) :]
        scores = (0.5 * query[row, :, None] @ keys[:, seen].mT).exp()
        weights = scores / (scores.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None]))
        torch.testing.assert_close(output[row], (weights @ values[:, seen])[:, 0])
