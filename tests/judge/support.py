"""What several tests of judge share."""

from tests.agents.support import write

# The judge's greedy reply decides the score. To one prompt, it is asked for a choice that it cannot write.
ASKS = """
    async def compute_score(data_source, solution_str, ground_truth, judge, raw_prompt, conversation):
        assert conversation[: len(raw_prompt)] == raw_prompt and conversation[-1]["role"] == "assistant"
        question = "".join(message["content"] for message in conversation)
        if question.startswith("2+"):
            return await judge.choose(question, {"good!": 5.0, "bad!": -5.0}, max_tokens=4)
        reply = await judge.ask(question, max_tokens=4)
        return dict(score=sum(map(ord, reply)) % 7, question=question, reply=reply, turns=len(conversation))
"""


def judged(judge, folder, *more):
    own = [f"judge={{model_path:'{judge}',max_num_seqs:16}}", "reward={max_error_share:0.25,failure_score:-1}"]
    own += [f"reward.custom_reward_function.path={write(folder / 'asks.py', ASKS)}", "data.shuffle=false"]
    return [*own, "trainer.total_training_steps=2", *more]
