"""Rows as agents make them, and the size of their prefix tree by its definition."""

import random

import torch

from megaflow.batch import Batch, Ragged


def episode_trees(seed, episodes=3, calls=5, longest=40):
    """Each call goes on from an earlier one: from its end, from a cut in it, or with a stretch of it deleted."""
    generator = random.Random(seed)

    def tokens(least, most):
        return [generator.randrange(101) for _ in range(generator.randint(least, most))]

    system = tokens(2, 6)
    rows = []
    for _ in range(episodes):
        histories = [system + tokens(1, 4)]
        for _ in range(calls):
            history = generator.choice(histories[-2:])
            cut, resumed = sorted(generator.choices(range(1, len(history) + 1), k=2))
            history = generator.choice([history, history[:resumed], history[:cut] + history[resumed:]])
            prompt = (history + tokens(0, 3))[: longest - 9]
            reply = tokens(1, 9)
            histories.append(prompt + reply)
            # Some rows carry part of their context in the response, untrained.
            start = generator.choice([len(prompt), generator.randint(1, len(prompt))])
            rows.append((prompt[:start], prompt[start:] + reply, [False] * (len(prompt) - start) + [True] * len(reply)))
    rows.append(rows[0])
    generator.shuffle(rows)
    prompts, responses, masks = zip(*rows, strict=True)
    return Batch(
        prompts=Ragged.of(prompts),
        responses=Ragged.of(responses),
        response_mask=Ragged.of(masks, torch.bool),
        advantages=Ragged.of([[generator.gauss(0, 1) for _ in response] for response in responses], torch.float32),
    )


def read_tokens(batch):
    rows = zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)
    return [tuple(prompt + response[:-1]) for prompt, response in rows]


def tree_size(batch, share=True):
    """Count the different prefixes of the rows, or all of them without sharing."""
    prefixes = [row[: end + 1] for row in read_tokens(batch) for end in range(len(row))]
    return len(set(prefixes) if share else prefixes)
