"""The one place where a token is committed. Every rule that ends a reply lives here, drafted or not."""

import hashlib
from array import array
from collections.abc import Iterable

from llguidance import LLMatcher

from specserve.engine.detokenizer import Detokenizer, StopScanner
from specserve.engine.messages import EngineInfo, Request, Update
from specserve.grammar.compiler import Compiler
from specserve.grammar.constraint import Constraint
from specserve.grammar.thinking_budget import ThinkingCounter
from specserve.scheduler.score_table import PromptScores
from specserve.scheduler.sequence import Sequence
from specserve.speculation.prediction import Prediction
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_kernels.records import MAX_END_TOKENS
from specserve_kernels.sampling import SamplingRule, TokenScore

# Below this, dividing by the temperature overflows long before it changes a choice.
_GREEDY_BELOW = 1e-5


class OutputSettings:
    """What all choices of all requests of one call have in common."""

    def __init__(
        self, request: Request, info: EngineInfo, tokenizer: Tokenizer, compiler: Compiler, grammar: LLMatcher | None
    ) -> None:
        params = request.params
        self.info, self.tokenizer, self.compiler, self.grammar = info, tokenizer, compiler, grammar
        self.stop_tokens = frozenset(params.stop_token_ids or ())
        self.end_tokens = self.stop_tokens | info.eos_tokens
        # Those that do end a reply, and the likeliest of them.
        self.ending_tokens = self.stop_tokens if params.ignore_eos and not request.grammar else self.end_tokens
        self.first_end_tokens = sorted(self.ending_tokens, key=lambda token: token not in info.eos_tokens)[
            :MAX_END_TOKENS
        ]
        self.early_banned = sorted(self.end_tokens)
        self.skipped = tokenizer.special_tokens - request.shown_tokens if params.skip_special_tokens else frozenset()


def sampling_key(request: Request, index: int) -> int:
    identity = f"{request.params.seed} {index} ".encode() + array("i", request.prompt).tobytes()
    return int.from_bytes(hashlib.sha256(identity).digest()[:8], "little")


def _rule(request: Request, index: int, settings: OutputSettings, is_constrained: bool) -> SamplingRule:
    params = request.params
    return SamplingRule(
        key=sampling_key(request, index),
        temperature=params.temperature if params.temperature >= _GREEDY_BELOW else 0.0,
        top_k=max(0, params.top_k),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        prompt_length=len(request.prompt),
        bias=request.bias,
        early_banned=[] if is_constrained else settings.early_banned,  # a constraint sees to min_tokens
        banned_until=len(request.prompt) + params.min_tokens if params.min_tokens else 0,
        end_tokens=settings.first_end_tokens,
        num_logprobs=params.logprobs,
        num_prompt_logprobs=params.prompt_logprobs or 0,
    )


def _constraint(request: Request, settings: OutputSettings) -> Constraint | None:
    budget, thinking = request.thinking_budget, None
    if budget and (budget.precedes_grammar or not settings.grammar):
        thinking = ThinkingCounter(budget, settings.tokenizer.token_bytes)
    if not (settings.grammar or request.token_filter or thinking):
        return None
    vocab, min_tokens = settings.info.num_tokens, request.params.min_tokens
    return Constraint(vocab, settings.grammar, request.token_filter, settings.end_tokens, min_tokens, thinking)


class OutputProcessor:
    """One choice of a request, from its arrival to its end."""

    def __init__(
        self,
        request: Request,
        index: int,
        settings: OutputSettings,
        prompt: list[int],
        prompt_scores: PromptScores | None,
    ) -> None:
        """`prompt` is the request's, as a list. It is copied."""
        params = request.params
        assert params.max_tokens is not None
        self.request, self.index = request, index
        self._settings = settings
        constraint = _constraint(request, settings)
        self.sequence = Sequence(
            tokens=prompt.copy(),
            max_length=len(prompt) + params.max_tokens,
            rule=_rule(request, index, settings, constraint is not None),
            end_tokens=settings.ending_tokens,
            # Without prefix caching, blocks are still shared among the choices of one request.
            cache_salt=request.scope if settings.info.prefix_caching else request.id.encode(),
            prompt_scores=prompt_scores,
            max_draft_tokens=params.max_spec_tokens,
            prediction=Prediction(request.prediction) if request.prediction else None,
            constraint=constraint,
            priority=request.priority,
            caller=request.caller,
            call=settings,
            # Tokens that are only scored stand for a reply, so compression meets them as it would meet that.
            context_length=len(prompt) if params.max_tokens or prompt_scores is None else request.scored_from,
        )
        self._detokenizer = Detokenizer(settings.tokenizer, () if request.grammar else prompt, settings.skipped)
        self._scanner = StopScanner(params.stop or (), params.include_stop_str_in_output)
        # Such a reply looks at a token only to see whether it is an end token, and to turn it into text.
        self._is_plain = params.detokenize and not (params.stop or request.prediction or self.sequence.constraint)
        self._has_sent = self.has_started = False
        self.num_counted = 0  # prompt tokens that the engine's statistics include

    def resume(self, tokens: Iterable[int]) -> None:
        """Goes through the tokens that another engine has committed. Their text has been sent."""
        sent = Update(self.request.id, self.index)
        for token in tokens:
            self._commit_token(token, sent)

    def commit(self, tokens: list[int], scores: list[TokenScore] | None = None, ends_in_nan: bool = False) -> Update:
        """Takes the target's tokens, up to the first that ends the reply. It keeps the lists."""
        sequence = self.sequence
        goes_on = len(sequence.tokens) + len(tokens) < sequence.max_length and sequence.end_tokens.isdisjoint(tokens)
        if not (goes_on and self._is_plain and self._has_sent) or ends_in_nan:
            return self.commit_one_by_one(tokens, scores or [], ends_in_nan)
        sequence.tokens += tokens
        return Update(self.request.id, self.index, tokens, self._detokenizer.add(tokens), scores or [])

    def commit_one_by_one(self, tokens: list[int], scores: list[TokenScore], ends_in_nan: bool = False) -> Update:
        sequence, update = self.sequence, Update(self.request.id, self.index)
        self._has_sent = True
        if sequence.num_generated == 0:
            update.prompt_scores = sequence.prompt_scores
            update.num_cached = sequence.num_cached or 0
        if sequence.prompt_scores is not None and sequence.prompt_scores.has_nan:
            tokens, ends_in_nan = [], True
        for token in tokens:
            if sequence.constraint and (reason := sequence.constraint.dead_end):
                update.fail("constraint_failed", reason)
                break
            self._commit_token(token, update)
            if update.finish_reason:
                break
        if ends_in_nan and not update.finish_reason:
            update.fail("nan_logits", "the model's logits are NaN; its weights or its quantization may be damaged")
        elif not tokens:  # max_tokens is 0
            update.finish_reason = "length"
        if update.finish_reason and (prediction := sequence.prediction):
            update.accepted_prediction_tokens = prediction.num_accepted
            update.rejected_prediction_tokens = prediction.num_rejected
        update.scores = scores[: len(update.tokens)]
        return update

    def _commit_token(self, token: int, update: Update) -> None:
        sequence, params = self.sequence, self.request.params
        sequence.tokens.append(token)
        update.tokens.append(token)
        if sequence.prediction:
            sequence.prediction.follow(token)
        if sequence.constraint:
            sequence.constraint.advance(token)
        is_end, is_last = self._is_end(token), len(sequence.tokens) == sequence.max_length

        stop = self._add_text(token, is_end, is_last, update) if params.detokenize else None
        if stop is not None:
            update.finish_reason, update.stop_reason = "stop", stop
        elif is_end or is_last:
            update.text += self._scanner.flush()
            update.finish_reason = "stop" if is_end else "length"
            update.stop_reason = token if is_end and token in self._settings.stop_tokens else None

    def _is_end(self, token: int) -> bool:
        if token not in self.sequence.end_tokens:
            return False
        dropped = b"" if self.request.params.include_stop_str_in_output else self._settings.tokenizer.token_bytes(token)
        return token in self._settings.info.eos_tokens or self._is_grammar_complete_without(len(dropped))

    def _add_text(self, token: int, is_end: bool, is_last: bool, update: Update) -> str | None:
        """Returns the stop string that the token completes."""
        settings, params = self._settings, self.request.params
        ends_grammar = self.request.grammar and token in settings.info.eos_tokens
        has_text = not is_end or (params.include_stop_str_in_output and not ends_grammar)
        text = self._detokenizer.add([token]) if has_text else ""
        if is_end or is_last:
            text += self._detokenizer.flush()
        released, stop = self._scanner.add(text, self._may_stop)
        if stop is None and not is_end and token in settings.skipped:
            name = settings.tokenizer.token_text(token)
            if any(name in one for one in params.stop or ()):
                more, stop = self._scanner.add(name, self._may_stop, is_shown=False)
                released += more
        update.text += released
        return stop

    def _may_stop(self, dropped: str) -> bool:
        is_long_enough = self.sequence.num_generated > self.request.params.min_tokens
        return is_long_enough and self._is_grammar_complete_without(
            len(dropped.encode()) + self._detokenizer.num_pending_bytes
        )

    def _is_grammar_complete_without(self, num_dropped_bytes: int) -> bool:
        """Under a grammar, a reply that ends with "stop" is always complete."""
        if not (self.request.grammar and (constraint := self.sequence.constraint)):
            return True
        return constraint.is_complete_without(num_dropped_bytes, self._settings.compiler.tokenizer)
