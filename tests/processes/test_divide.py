import random

from upweight.data.records import Group
from upweight.engine.batching import distinct_tokens, prompt_of
from upweight.runtime import processes


def test_shares_are_balanced_by_tokens_and_keep_a_prompts_answers_together(monkeypatch):
    monkeypatch.setattr(processes, "world", lambda: processes.World(count=3))
    draws = random.Random(0)
    for _ in range(50):
        prompts = [[n] * draws.randint(1, 80) for n in range(draws.randint(1, 20))]
        groups = [Group(draws.choice(prompts), [[0] * draws.randint(0, 20)]) for _ in range(30)]
        shares = processes.divide(groups, prompt_of, distinct_tokens)
        assert sorted(index for share in shares for index in share) == list(range(30))
        held = [{prompt_of(groups[index]) for index in share} for share in shares]
        assert sum(map(len, held)) == len(set(map(prompt_of, groups)))
        cost = {
            p: distinct_tokens([g for g in groups if prompt_of(g) == p]) for h in held for p in h
        }
        loads = [sum(cost[prompt] for prompt in own) for own in held]
        assert max(loads) <= sum(loads) / 3 + max(cost.values()) * 2 / 3


def test_prompts_that_open_alike_go_to_one_process(monkeypatch):
    monkeypatch.setattr(processes, "world", lambda: processes.World(count=3))
    groups = [Group([n % 3] * 100 + [n] * 5, [[0] * 5]) for n in range(12)]
    shares = processes.divide(groups, prompt_of, distinct_tokens)
    assert shares == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]
