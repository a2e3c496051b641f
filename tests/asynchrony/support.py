"""What the tests of asynchronous training share."""

import functools

import torch

from megaflow.algorithms.supervised import likelihood_loss
from megaflow.batch import Batch, Ragged
from tests.support import oracle
from tests.support.runs import write_rows

SEPARATE = "placement.pools={actor:1,rollout:1}"
GAP = "training/rollout_logprob_gap"
STALENESS = "training/off_policy/staleness"


def one_epoch(folder, steps, batch_size=2):
    """Keys for a run that goes through its prompts, which are "0?", "1?" and so on, exactly once."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = write_rows(folder / "epoch.jsonl", [f"{number}?" for number in range(steps * batch_size)])
    data = f"data={{train_files:'{rows}',train_batch_size:{batch_size}}}"
    return [data, f"trainer.total_training_steps={steps}", "actor.ppo_max_token_len_per_gpu=512"]


def trained_batches(run):
    """A dict that fills with each step's batch as the actor gets it."""
    batches = {}
    update = run.actor.update

    def recording(batch, step, *more):
        batches[step] = batch
        return update(batch, step, *more)

    run.actor.update = recording
    return batches


def trained_rows(batches):
    return sorted(int(batch["row"][rows[0]]) for batch in batches for rows in batch.rows_by("group"))


class Versions:
    """Keeps the weights of each step, and checks tokens against transformers under the version that they claim."""

    def __init__(self, run, folder):
        self._folder = folder
        self._temperature = run.config.rollout.temperature
        self.model = functools.cache(lambda step: oracle.load(folder / f"version-{step}"))
        self.follow(run)

    def follow(self, run):
        load_weights = run.rollout.load_weights
        queued = set()

        def keep():
            target = self._folder / f"version-{run.actor.update_steps[-1]}"
            if not target.exists() and target not in queued:
                queued.add(target)
                run.actor.export(target)

        def keeping(actor):
            keep()
            return load_weights(actor)

        keep()
        run.rollout.load_weights = keeping

    @torch.no_grad()
    def check(self, batch):
        """Returns how far the log-probs are from those of the version before, which a mix-up would have to hide in."""
        distance = 0
        names = "responses", "response_mask", "rollout_log_probs", "token_versions"
        for prompt, response, mask, recorded, versions in zip(
            batch["prompts"].tolist(), *(batch[name].rows() for name in names), strict=True
        ):
            for version in versions[mask].unique().tolist():
                own = mask & (versions == version)
                score = functools.partial(oracle.score, prompt=prompt, response=response.tolist())
                expected = score(self.model(version), temperature=self._temperature)[0]
                torch.testing.assert_close(recorded[own], expected[own], rtol=0, atol=1e-4)
                if version and (self._folder / f"version-{version - 1}").exists():
                    older = score(self.model(version - 1), temperature=self._temperature)[0]
                    distance = max(distance, float((older - recorded)[own].abs().max()))
        return distance


PROMPT = list(range(20, 40))


def update(run):
    tokens = Ragged.of([list(range(10, 30))])
    rows = Batch(prompts=Ragged.of([PROMPT]), responses=tokens, response_mask=tokens.like(tokens.values > 0))
    run.actor.train(rows.join(group=torch.zeros(1)), likelihood_loss, 1).result()
