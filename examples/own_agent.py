"""Trains an agent of your own, written with the openai client. Arguments are overrides."""

import sys
from itertools import permutations

from openai import OpenAI

import skyrl_agent

EXAMPLE = [{"role": "user", "content": "Which is larger, 7 or 9?"}, {"role": "assistant", "content": "9"}]


def agent(task: dict[str, str], endpoint: skyrl_agent.Endpoint) -> float:
    """Plays one episode, and returns its reward. A second try earns half."""
    messages = [*EXAMPLE, {"role": "user", "content": task["question"]}]
    with OpenAI(base_url=endpoint.base_url, api_key=endpoint.api_key) as client:
        for reward in (1.0, 0.5):
            reply = client.chat.completions.create(model=endpoint.model, messages=messages).choices[0].message
            if reply.content.strip(" .\n") == task["answer"]:
                return reward
            messages += [reply, {"role": "user", "content": "No. Reply with the larger number alone."}]
    return 0.0


every = [{"question": f"Which is larger, {a} or {b}?", "answer": str(max(a, b))} for a, b in permutations(range(7), 2)]
held_out, tasks = every[::3], every[1::3] + every[2::3]
settings = {"run_dir": "runs/own-agent", "trainer.epochs": 2, "generator.sampling_params.max_generate_length": 4}
result = skyrl_agent.train("quickstart", settings, *sys.argv[1:], agent=agent, tasks=tasks, val_tasks=held_out)

run = skyrl_agent.read_run(result.run_dir)
gain = skyrl_agent.compare(run.score(step=0), run.score()).pass_rate
print(f"Right at the first try: {gain.first:.2f} before, {gain.second:.2f} after. The model is in {run.model}.")
