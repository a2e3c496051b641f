"""`megaflow eval`: stream a file of responses through the reward workers. It imports an engine only for a model."""

import itertools
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

import pyarrow

from megaflow.algorithms.failures import failure_counts
from megaflow.cluster.session import ray_session
from megaflow.config.schema import Config
from megaflow.data.fields import extra_info_of, named, prompt_of, responses_of, source_of, truth_of
from megaflow.data.files import Row, read_rows
from megaflow.data.output import Output
from megaflow.errors import UserError, refuse
from megaflow.models.chat.encoder import check_text
from megaflow.models.chat.renderer import Renderer
from megaflow.rewards.load import load_reward
from megaflow.rewards.ranking import Ranking
from megaflow.rewards.service.pool import RewardPool
from megaflow.rewards.service.scoring import Asked, ManagerRow, Scoring, request_for
from megaflow.rewards.tally import Tally
from megaflow.rewards.verdicts import Call, Verdict
from megaflow.tracking.console import Progress, notice

if TYPE_CHECKING:
    from megaflow.offline.scoring_models import ScoringModels

_LARGEST_BLOCK = 1024  # rows
_WHOLE_BATCH = 256
_RANKED_TOGETHER = 4096  # rows, whose scores show the scale to the failures among them
_ADDED = {"scores": pyarrow.list_(pyarrow.float64()), "verdicts": pyarrow.list_(pyarrow.string())}

type _Scored = list[tuple[Row, list[Verdict]]]


class Evaluation:
    """One run of `megaflow eval`. The constructor reads and checks the whole input, before Ray starts."""

    def __init__(self, config: Config, overwrite: bool = False) -> None:
        if not config.data.path:
            raise UserError("data.path is not set: give a Parquet, JSONL or JSON file with a column of responses")
        if config.reward.truncated_score is not None:
            notice("reward.truncated_score does not apply: a file does not say which responses were cut off")
        self._data = config.data
        self._models: ScoringModels | None = None
        if config.reward.reward_model.enable or config.judge.model_path:
            from megaflow.offline import scoring_models

            self._models = scoring_models.ScoringModels(config)
            config = self._models.config
        self._has_rule = bool(config.reward.rule_weight)
        self._reward = load_reward(config)
        self._ranking = Ranking("reward", config.reward)
        if config.judge.model_path:
            from megaflow.preflight.judge import judge_faults

            refuse(judge_faults(config, {"reward": self._reward}))
        reward = self._reward
        reads_prompts = reward.manager_source or reward.reads_conversation or config.reward.reward_model.enable
        self._renderer = _renderer(config) if reward.manager_source or reward.overlong else None
        self._tokenizer: Any = self._renderer.encoder.tokenizer if self._renderer else None
        self._rows = self._responses = 0
        for row in read_rows("data.path", self._data.path, self._data, has_truths=True):
            self._rows += 1
            self._responses += len(responses_of(row, self._data))
            if self._has_rule:
                self._reward.check_row(row.origin, source_of(row, self._data), truth_of(row, self._data))
            if reads_prompts:
                prompt_of(row, self._data)
        if not self._rows:
            raise UserError(f"data.path: {self._data.path} has no rows")
        self._output = Output(self._data, _ADDED, overwrite) if self._data.output_path else None

    def run(self) -> dict[str, float]:
        """Score every row, write the output file if there is one, and return the metrics."""
        tallies: dict[str, Tally] = defaultdict(Tally)
        with ray_session(), ExitStack() as stack:
            if self._models:
                stack.enter_context(self._models.started())
            if judge := self._models and self._models.judge:
                self._reward = self._reward.with_judge(judge.address, judge.tokenizer)
            pool = stack.enter_context(closing(RewardPool(self._reward, self._tokenizer, {})))
            scoring = Scoring(self._reward, pool, self._responses)

            def tallied() -> Iterator[tuple[Row, list[Verdict]]]:
                for rows in itertools.batched(self._scored(scoring, pool.most_workers), _RANKED_TOGETHER):
                    for row, verdicts in self._ranked(rows) if scoring.failures else rows:
                        tallies[source_of(row, self._data)].add(verdicts)
                        yield row, verdicts

            if self._output:
                self._output.write(itertools.starmap(self._with_scores, tallied()))
            else:
                deque(tallied(), maxlen=0)
        for line in scoring.notices():
            notice(line)
        totals = {"rows": self._rows, "responses": self._responses}
        return _metrics(tallies) | totals | failure_counts(scoring.failures)

    def _ranked(self, rows: Sequence[tuple[Row, list[Verdict]]]) -> _Scored:
        verdicts = [verdict for _, own in rows for verdict in own]
        sources = [source_of(row, self._data) for row, own in rows for _ in own]
        ranked = iter(self._ranking.ranked(verdicts, sources, [False] * len(verdicts), is_for_training=False))
        return [(row, list(itertools.islice(ranked, len(own)))) for row, own in rows]

    def _scored(self, scoring: Scoring, workers: int) -> Iterator[tuple[Row, list[Verdict]]]:
        """Yield the rows in order with their verdicts. Just enough blocks are under way to keep the workers busy."""
        size = min(self._rows // 100 + 1, _LARGEST_BLOCK)
        if self._reward.takes_whole_batch or self._models:
            size = _WHOLE_BATCH
        progress = Progress("scored", self._rows)
        waits: deque[Callable[[], _Scored]] = deque()

        def oldest_block() -> _Scored:
            block = waits.popleft()()
            progress.add(len(block))
            return block

        for rows in itertools.batched(read_rows("data.path", self._data.path, self._data, has_truths=True), size):
            waits.append(self._submit(rows, scoring))
            if len(waits) * size > 2 * workers * _LARGEST_BLOCK:
                yield from oldest_block()
        while waits:
            yield from oldest_block()

    def _submit(self, rows: Sequence[Row], scoring: Scoring) -> Callable[[], _Scored]:
        """Start scoring a block of rows. Return a function that waits for their verdicts."""
        calls: list[Call] = []
        counts = []
        for row in rows:
            source = source_of(row, self._data)
            truth = truth_of(row, self._data)
            extra_info = extra_info_of(row, self._data)
            responses = responses_of(row, self._data)
            calls += [(source, response, truth, extra_info, None) for response in responses]
            counts.append(len(responses))
        row_of_each = [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]
        origins = [row.origin for row in row_of_each]
        tokens = self._response_tokens([call[1] for call in calls], origins) if self._tokenizer is not None else []
        asked = (Asked(prompt_of(row, self._data)) for row in row_of_each)
        request = request_for(self._reward, calls, self._manager_rows(rows, counts, tokens), asked)
        wait = scoring.submit(request, origins) if self._has_rule else list

        def scored() -> _Scored:
            try:
                verdicts = wait()
            finally:
                if self._models and self._models.judge:
                    self._models.judge.check()
            if penalty := self._reward.overlong:
                for verdict, response in zip(verdicts, tokens, strict=self._has_rule):
                    penalty.apply(verdict, len(response))
            if self._models:
                verdicts = self._models.with_model_scores(row_of_each, [call[1] for call in calls], verdicts)
            ends = itertools.accumulate(counts)
            return [(row, verdicts[end - count : end]) for row, count, end in zip(rows, counts, ends, strict=True)]

        return scored

    def _response_tokens(self, texts: list[str], origins: list[str]) -> list[list[int]]:
        """Tokenise responses. As in sampling, each gets the end token, unless it has reached the length limit."""
        assert self._renderer
        for text, origin in zip(texts, origins, strict=True):
            with named(Row(origin, {})):
                check_text(text)
        limit = self._data.max_response_length
        end = self._tokenizer.eos_token_id or 0
        return [ids if len(ids) >= limit else [*ids, end] for ids in self._renderer.encoder.encode(texts)]

    def _manager_rows(self, rows: Sequence[Row], counts: list[int], tokens: list[list[int]]) -> Iterator[ManagerRow]:
        from megaflow.data.prompts import tokenize_prompts

        assert self._renderer
        responses = iter(tokens)
        prompts, _ = tokenize_prompts(rows, self._renderer, self._data)
        for row, prompt, count in zip(rows, prompts, counts, strict=True):
            for response in itertools.islice(responses, count):
                yield ManagerRow(prompt, response, row.columns, prompt_of(row, self._data), row.origin)

    def _with_scores(self, row: Row, verdicts: list[Verdict]) -> dict[str, Any]:
        assert self._output
        # A Parquet column has one type, and a reward may report anything.
        written = [json.dumps(v, ensure_ascii=False) for v in verdicts] if self._output.is_parquet else verdicts
        return row.columns | {"scores": [verdict["score"] for verdict in verdicts], "verdicts": written}


def _renderer(config: Config) -> Renderer:
    from megaflow.models.hub import Model
    from megaflow.models.tokenizer import load_renderer, load_tokenizer

    if not config.model.path:
        raise UserError("a reward manager or the overlong penalty reads tokens, so set model.path for its tokenizer")
    model = Model.find(config.model.path)
    return load_renderer(config, model, load_tokenizer(model, "model.path", config.model.trust_remote_code))


def _metrics(tallies: dict[str, Tally]) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for source, tally in tallies.items():
        means = tally.means()
        metrics[f"test_score/{source}"] = means.pop("score")
        metrics |= {f"pass@{k}/{source}": chance for k, chance in tally.passes().items()}
        if majority := tally.majority():
            metrics[f"maj@{majority[0]}/{source}"] = majority[1]
        metrics |= {f"reward/{name}/{source}": mean for name, mean in means.items()}
        metrics[f"rows/{source}"] = tally.prompts
    return metrics
