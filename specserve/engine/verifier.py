"""Runs the target over a step's rows. A drafted token is accepted exactly when the target chooses it too."""

from dataclasses import dataclass, field

from specserve.models.runner import ModelRunner
from specserve.scheduling.sequence import Work
from specserve_kernels.batch import Rows, Span
from specserve_kernels.sampling import Draw, Question, TokenScore


@dataclass(eq=False)
class Verdict:
    work: Work
    tokens: list[int] = field(default_factory=list)  # the accepted part of the draft, then one more
    scores: list[TokenScore] = field(default_factory=list)  # of those tokens, if asked for
    prompt_scores: list[TokenScore] = field(default_factory=list)  # of the prompt's next unscored tokens

    @property
    def on_draft(self) -> bool:
        """Whether every token so far is the drafted one, so that the next row has the right context."""
        return self.tokens == self.work.draft[: len(self.tokens)]


class Verifier:
    def __init__(self, runner: ModelRunner, num_tokens: int) -> None:
        self.runner, self._num_tokens = runner, num_tokens

    def verify(self, step: list[Work]) -> list[Verdict]:
        verdicts = [Verdict(work) for work in step]
        spans = []
        outputs: list[tuple[Verdict, int]] = []  # each with the position of the token that its logits are for
        for verdict in verdicts:
            work, sequence = verdict.work, verdict.work.sequence
            first = max(sequence.computed, sequence.first_output) + 1
            positions = range(first, work.end + len(work.draft) + 1)
            outputs += [(verdict, position) for position in positions]
            tokens = sequence.tokens[sequence.computed : work.end] + work.draft
            spans.append(Span(tokens, sequence.computed, sequence.blocks, len(positions)))
        self.runner.forward(spans)
        for rows, logits in self.runner.logits():
            self._read(logits, outputs[rows.start : rows.stop])
        return verdicts

    def _read(self, logits: Rows, outputs: list[tuple[Verdict, int]]) -> None:
        # All rows are sampled at once, each as if the draft before it were accepted.
        draws = []
        for row, (verdict, position) in enumerate(outputs):
            sequence = verdict.work.sequence
            if len(sequence.tokens) <= position < sequence.max_length:
                drafted = verdict.work.draft[: position - len(sequence.tokens)]
                draws.append(Draw(row, sequence.rule, sequence.tokens, drafted))
        choices = self.runner.backend.sample(logits, self._num_tokens, draws)

        questions = []
        for draw, choice in zip(draws, choices, strict=True):
            verdict, _ = outputs[draw.row]
            if verdict.on_draft:
                verdict.tokens.append(choice.token)
                if (num_top := verdict.work.sequence.num_top_logprobs) is not None:
                    questions.append(Question(draw.row, choice.token, num_top))
        for row, (verdict, position) in enumerate(outputs):
            sequence = verdict.work.sequence
            if position < sequence.prompt_length:
                questions.append(Question(row, sequence.tokens[position], sequence.num_top_prompt_logprobs))
        if not questions:
            return

        for question, score in zip(
            questions, self.runner.backend.score(logits, self._num_tokens, questions), strict=True
        ):
            verdict, position = outputs[question.row]
            in_prompt = position < verdict.work.sequence.prompt_length
            (verdict.prompt_scores if in_prompt else verdict.scores).append(score)
