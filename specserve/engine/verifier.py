"""Runs the target over a step's rows. A drafted token is accepted exactly when the target chooses it too."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import NamedTuple

from specserve.models.runner import ModelRunner
from specserve.scheduler.sequence import DraftRow, Work
from specserve_kernels.batch import Activations, Span
from specserve_kernels.sampling import Draw, Question, Sampled, TokenScore


@dataclass(eq=False)
class Verdict:
    """Until its step is finished, `tokens` and `scores` are those after the last token and after each drafted one."""

    work: Work
    accepted: list[DraftRow] = field(default_factory=list)  # a path of the draft
    tokens: list[int] = field(default_factory=list)  # those of the path, then one more
    scores: list[TokenScore] = field(default_factory=list)  # of those tokens, if asked for
    prompt_scores: list[TokenScore] = field(default_factory=list)  # of the prompt's next unscored tokens
    nan_rows: set[int] = field(default_factory=set)  # places in `tokens` whose logits held a NaN
    ends_in_nan: bool = False  # once finished: `tokens` stops short of such a row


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


class _Output(NamedTuple):
    verdict: Verdict
    position: int  # of the token that the row's logits are for
    drafted: tuple[int, ...] = ()  # the row's own token and its ancestors, from the first


def _outputs(verdict: Verdict) -> list[_Output]:
    work, sequence = verdict.work, verdict.work.sequence
    first = max(sequence.computed, sequence.first_output) + 1
    drafted: list[_Output] = []
    for row in work.draft:
        ancestors = drafted[row.parent].drafted if row.parent >= 0 else ()
        drafted.append(_Output(verdict, row.position + 1, (*ancestors, row.token)))
    return [*(_Output(verdict, position) for position in range(first, work.end + 1)), *drafted]


def _spans(work: Work, num_outputs: int) -> Iterator[Span]:
    sequence = work.sequence
    trunk = [row.token for row in work.draft if row.branch.parent is None]
    tokens = sequence.tokens[sequence.computed : work.end] + trunk
    yield Span(
        tokens, sequence.computed, sequence.blocks, num_outputs - len(work.draft) + len(trunk), (), sequence.evicted
    )
    for branch, rows in groupby(work.draft[len(trunk) :], lambda row: row.branch):
        tokens = [row.token for row in rows]
        yield Span(tokens, branch.start, branch.blocks, len(tokens), branch.copies(), sequence.evicted)


class Verifier:
    def __init__(self, runner: ModelRunner, num_tokens: int) -> None:
        self.runner, self.num_tokens = runner, num_tokens

    def start(self, step: list[Work]) -> Verification:
        verification = Verification([Verdict(work) for work in step])
        spans: list[Span] = []
        outputs: list[_Output] = []
        for verdict in verification.verdicts:
            own = _outputs(verdict)
            spans += _spans(verdict.work, len(own))
            outputs += own
        self.runner.forward(spans)
        for rows, logits in self.runner.logits():
            self._ask(logits, outputs[rows.start : rows.stop], verification)
        return verification

    def finish(self, verification: Verification) -> list[Verdict]:
        """Waits for the step."""
        for owners, sampled in verification.draws:
            for verdict, choice in zip(owners, sampled.wait(), strict=True):
                if choice.has_nan:
                    verdict.nan_rows.add(len(verdict.tokens))
                verdict.tokens.append(choice.token)
        for lists, wait in verification.questions:
            for scores, score in zip(lists, wait(), strict=True):
                scores.append(score)
        for verdict in verification.verdicts:
            if verdict.work.draft or verdict.nan_rows:
                self._keep_path(verdict)
        return verification.verdicts

    def keep_accepted(self, verdicts: Iterable[Verdict]) -> None:
        """Moves the rows that were accepted off the trunk into their sequences' blocks. No step may run in between."""
        pairs = []
        for verdict in verdicts:
            for row in verdict.accepted:
                if row.branch.parent:
                    trunk = verdict.work.draft[0].branch
                    pairs.append((row.branch.slot(row.position), trunk.slot(row.position)))
        self.runner.move(pairs)

    def _keep_path(self, verdict: Verdict) -> None:
        draft = verdict.work.draft
        drafted = self.runner.backend.resolve([row.token for row in draft]) if draft else []
        rows = [0, *(index + 1 for index in self._accept(draft, drafted, verdict.tokens))]
        kept = list(takewhile(lambda row: row not in verdict.nan_rows, rows))
        verdict.ends_in_nan = len(kept) < len(rows)
        verdict.accepted = [draft[row - 1] for row in kept[1:]]
        verdict.tokens = [verdict.tokens[row] for row in kept]
        verdict.scores = verdict.scores and [verdict.scores[row] for row in kept]

    def _accept(self, draft: list[DraftRow], drafted: list[int], chosen: list[int]) -> list[int]:
        """The longest path on which the target chose every token. Siblings that were promises may be equal."""
        paths: dict[int, list[int]] = {-1: []}
        for index, row in enumerate(draft):
            if row.parent in paths and drafted[index] == chosen[row.parent + 1]:
                paths[index] = [*paths[row.parent], index]
        return max(paths.values(), key=len)

    def _ask(self, logits: Activations, outputs: list[_Output], verification: Verification) -> None:
        # All rows are sampled and scored at once, each as if its ancestors were accepted.
        backend, draws, questions, lists = self.runner.backend, [], [], []
        for row, (verdict, position, drafted) in enumerate(outputs):
            sequence = verdict.work.sequence
            if len(sequence.tokens) <= position < sequence.max_length:
                draws.append(Draw(row, sequence.rule, sequence.tokens, drafted, allowed=sequence.mask(drafted)))
            elif position < sequence.prompt_length:
                questions.append(Question(row, sequence.tokens[position], sequence.num_top_prompt_logprobs))
                lists.append(verdict.prompt_scores)
        owners = [outputs[draw.row].verdict for draw in draws]
        sampled = backend.start_sampling(logits, self.num_tokens, draws)
        for draw, verdict, token in zip(draws, owners, sampled.tokens, strict=True):
            if (num_top := verdict.work.sequence.num_top_logprobs) is not None:
                questions.append(Question(draw.row, token, num_top))
                lists.append(verdict.scores)
        verification.draws.append((owners, sampled))
        verification.questions.append((lists, backend.start_scoring(logits, self.num_tokens, questions)))
