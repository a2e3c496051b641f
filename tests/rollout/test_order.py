"""The order in which a batch's prompts are sampled."""

from megaflow.sampling.messages import Sampling
from tests.support.runs import tiny_run


def test_prompts_that_were_long_last_time_begin_first_and_get_the_same_responses(shells, tiny, tmp_path):
    with tiny_run(
        shells, tiny(), tmp_path, "data.max_response_length=90", "actor.ppo_max_token_len_per_gpu=128"
    ) as run:
        prompts = run.setup.inputs.train.batch(range(8)).repeat(2)
        first = run.rollout.generate(prompts, Sampling(90), "again").result()
        begun = []
        submit = run.rollout.generator.submit

        def recording_submit(groups):
            begun.extend(group[0].prompt.tolist() for group in groups)
            return submit(groups)

        run.rollout.generator.submit = recording_submit
        second = run.rollout.generate(prompts, Sampling(90), "again").result()
    lengths = first["responses"].lengths
    longest = [max(lengths[row : row + 2]) for row in map(prompts["prompts"].tolist().index, begun)]
    assert longest == sorted(longest, reverse=True) and begun != prompts["prompts"].tolist()[::2]
    assert second["responses"].tolist() == first["responses"].tolist()
