"""Runs the target over a step's rows. A drafted token is accepted exactly when the target chooses it too."""

from collections.abc import Callable
from dataclasses import dataclass, field

from specserve.models.runner import ModelRunner
from specserve.scheduling.sequence import Work
from specserve_kernels.batch import Rows, Span
from specserve_kernels.sampling import Draw, Question, Sampled, TokenScore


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


@dataclass
class Verification:
    """A step that may still be running."""

    verdicts: list[Verdict]  # empty until it is finished
    draws: list[tuple[list[Verdict], Sampled]] = field(default_factory=list)  # with the owner of each
    # For each question, the list that its answer belongs in.
    questions: list[tuple[list[list[TokenScore]], Callable[[], list[TokenScore]]]] = field(default_factory=list)

    @property
    def promises(self) -> dict[Work, int]:
        """Of the next tokens, in a step without drafts."""
        return {
            verdict.work: token
            for owners, sampled in self.draws
            for verdict, token in zip(owners, sampled.tokens, strict=True)
        }


class Verifier:
    def __init__(self, runner: ModelRunner, num_tokens: int) -> None:
        self.runner, self.num_tokens = runner, num_tokens

    def start(self, step: list[Work]) -> Verification:
        verification = Verification([Verdict(work) for work in step])
        spans = []
        outputs: list[tuple[Verdict, int]] = []  # each with the position of the token that its logits are for
        for verdict in verification.verdicts:
            work, sequence = verdict.work, verdict.work.sequence
            first = max(sequence.computed, sequence.first_output) + 1
            positions = range(first, work.end + len(work.draft) + 1)
            outputs += [(verdict, position) for position in positions]
            tokens = sequence.tokens[sequence.computed : work.end] + work.draft
            spans.append(Span(tokens, sequence.computed, sequence.blocks, len(positions)))
        self.runner.forward(spans)
        for rows, logits in self.runner.logits():
            self._ask(logits, outputs[rows.start : rows.stop], verification)
        return verification

    def finish(self, verification: Verification) -> list[Verdict]:
        """Waits for the step."""
        for owners, sampled in verification.draws:
            for verdict, choice in zip(owners, sampled.wait(), strict=True):
                if not verdict.tokens:
                    verdict.work.draft = self.runner.backend.resolve(verdict.work.draft)
                if verdict.on_draft:
                    verdict.tokens.append(self._next_token(verdict, choice.token))
        for lists, wait in verification.questions:
            for scores, score in zip(lists, wait(), strict=True):
                scores.append(score)
        for verdict in verification.verdicts:
            del verdict.scores[len(verdict.tokens) :]
        return verification.verdicts

    def _next_token(self, verdict: Verdict, chosen: int) -> int:
        return chosen

    def _ask(self, logits: Rows, outputs: list[tuple[Verdict, int]], verification: Verification) -> None:
        # All rows are sampled and scored at once, each as if the draft before it were accepted.
        backend, draws, questions, lists = self.runner.backend, [], [], []
        for row, (verdict, position) in enumerate(outputs):
            sequence = verdict.work.sequence
            if len(sequence.tokens) <= position < sequence.max_length:
                drafted = verdict.work.draft[: position - len(sequence.tokens)]
                draws.append(Draw(row, sequence.rule, sequence.tokens, drafted))
            elif position < sequence.prompt_length:
                questions.append(Question(row, sequence.tokens[position], sequence.num_top_prompt_logprobs))
                lists.append(verdict.prompt_scores)
        owners = [outputs[draw.row][0] for draw in draws]
        sampled = backend.start_sampling(logits, self.num_tokens, draws)
        for draw, verdict, token in zip(draws, owners, sampled.tokens, strict=True):
            if (num_top := verdict.work.sequence.num_top_logprobs) is not None:
                questions.append(Question(draw.row, token, num_top))
                lists.append(verdict.scores)
        verification.draws.append((owners, sampled))
        verification.questions.append((lists, backend.start_scoring(logits, self.num_tokens, questions)))
