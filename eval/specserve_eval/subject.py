"""A model under test. It is loaded only when it is asked something that the store cannot answer."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance

from specserve.config.engine import EngineConfig
from specserve.config.lora import sole_adapter
from specserve.startup.model_plan import ModelPlan
from specserve_eval.build import build_digest
from specserve_eval.fingerprint import digest, identify, pin, with_adapter
from specserve_eval.front_end import FrontEnd
from specserve_eval.lm import SHARING_BLOCK_SIZE, SpecserveLM
from specserve_eval.replies import Reply
from specserve_eval.stage import Stage
from specserve_eval.store import Store
from specserve_eval.tasks.request_task import SERVED
from specserve_eval.tasks.task import Outcome, Task, blaming

_GENERATED = "generate_until"


class Item(NamedTuple):
    task: Task
    number: int


class _Question(NamedTuple):
    request: Instance
    is_chat: bool

    @property
    def key(self) -> list[Any]:
        return [self.request.request_type, self.is_chat, self.request.args]


class Subject:
    def __init__(self, name: str, config: EngineConfig, stage: Stage, store: Store) -> None:
        self.name, self.stage, self._store = name, stage, store
        self.lora = sole_adapter(config.lora_modules)
        self.plan = ModelPlan.for_target(config)
        self.identity = with_adapter(identify(config, self.plan, stage.chat), self.plan, self.lora)
        self.tokenizer = self.plan.checkpoint.tokenizer
        self.positions = self.plan.checkpoint.model_config.rope.max_positions
        self.outcomes: dict[Item, Outcome] = {}
        self.prompt_digests: dict[Item, str] = {}  # of the tokens that the model was given
        # It is loaded many times, and its files could change in between.
        self.config = self._scoring_config = pin(config, self.plan, self.tokenizer.templates)
        self.front_end = FrontEnd(self.plan.checkpoint, stage.chat, config.max_model_len or self.positions)

    def prepare(self, context: int, has_choices: bool) -> None:
        """Only the context can change a result, by what it cuts off. So all models of a run get the same."""
        block_size = SHARING_BLOCK_SIZE if has_choices else self.config.block_size
        self._scoring_config = replace(
            self.config.for_large_batches(), max_model_len=context, block_size=block_size, enable_prefix_caching=True
        )
        self.front_end = FrontEnd(self.plan.checkpoint, self.stage.chat, context)

    @property
    def model(self) -> SpecserveLM:
        return self.stage.load(self._scoring_config)

    @property
    def should_stay(self) -> bool:
        return self.stage.should_stay(self._scoring_config)

    def recall(self, question: Any) -> bytes | None:
        return self._store.get(self._key(question))

    def remember(self, question: Any, answer: bytes) -> None:
        self._store.put(self._key(question), answer)

    def score(self, items: Sequence[Item], total: int) -> None:
        """Fills in `outcomes`. `total` is the most items that the run will ask of this model."""
        asked = {item: self._questions(item) for item in items if item not in self.outcomes}
        missing = [item for item, own in asked.items() if self._unanswered(own)]
        wider = dict.fromkeys(Item(task, other) for task, number in missing for other in task.companions(number))
        if unanswered := self._unanswered([one for item in wider for one in asked.get(item) or self._questions(item)]):
            self.model  # noqa: B018  loading has a progress bar of its own
            done = len(self.outcomes) + len(asked) - len(missing)
            with self.stage.progress(f"{self.name}: items", done, total) as advance:
                self._ask(unanswered, lambda: advance(len(missing) / len(unanswered)))
        for item, own in asked.items():
            self.outcomes[item] = self._outcome(item, own)
            self.prompt_digests[item] = digest([self._prompt(question.request) for question in own])

    def write_answers(self, items: Sequence[Item]) -> None:
        """Has the model write the answers that scoring has not shown, all at once."""
        questions = [self._writing(item) for item in items if self.outcomes[item].answer is None]
        if unanswered := self._unanswered(questions):
            self._ask(unanswered, lambda: None)

    def answer(self, item: Item) -> str:
        """After `write_answers`."""
        scored = self.outcomes[item].answer
        return Reply(**self._stored(self._writing(item))).text if scored is None else scored

    def transcript(self, item: Item) -> tuple[list[int], list[int]]:
        """After `score`, of an item that is a request to the server: the tokens of its prompt and of its reply."""
        (question,) = self._questions(item)
        return self._prompt(question.request), Reply(**self._stored(question)).tokens

    def _questions(self, item: Item) -> list[_Question]:
        requests = item.task.requests(item.number, self.front_end.render_chat)
        return [_Question(request, item.task.is_chat) for request in requests]

    def _unanswered(self, questions: list[_Question]) -> list[_Question]:
        return [question for question in questions if self.recall(question.key) is None]

    def _stored(self, question: _Question) -> Any:
        return json.loads(self.recall(question.key) or b"")

    def _outcome(self, item: Item, questions: list[_Question]) -> Outcome:
        is_cut_off = False
        for question in questions:
            request, answer = question.request, self._stored(question)
            if request.request_type == SERVED:
                answer = Reply(**answer)
            elif request.request_type == _GENERATED:
                answer, is_cut_off = answer["text"], is_cut_off or answer["is_cut_off"]
            request.resps.append(tuple(answer) if isinstance(answer, list) else answer)
        outcome = item.task.outcome(item.number, [question.request for question in questions])
        return replace(outcome, is_cut_off=True, is_unanswered=outcome.score == 0) if is_cut_off else outcome

    def _prompt(self, request: Instance) -> list[int]:
        if request.request_type == SERVED:
            with blaming(request.task_name):
                return self.front_end.exchange(*request.args).prompt
        return self.tokenizer.encode_with_one_bos("".join(part for part in request.args if isinstance(part, str)))

    def _writing(self, item: Item) -> _Question:
        """As many tokens as the expected answer has. lm-eval counts a space before that as part of it."""
        ((scoring, _),) = self._questions(item)
        context, expected = scoring.args
        options = {"until": [], "do_sample": False, "max_gen_toks": max(1, len(self.tokenizer.encode(expected, False)))}
        return _Question(replace(scoring, request_type=_GENERATED, arguments=(context.rstrip(), options)), False)

    def _ask(self, questions: list[_Question], on_answer: Callable[[], None]) -> None:
        def keep(is_chat: bool, kind: str, arguments: Any, answer: Any) -> None:
            self.remember([kind, is_chat, arguments], json.dumps(answer).encode())
            on_answer()

        groups = defaultdict[tuple[str, bool], list[Instance]](list)
        # A second request of the same text would be sampled with another seed, and overwrite the first.
        for request, is_chat in {digest(question.key): question for question in questions}.values():
            groups[request.request_type, is_chat].append(request)
        for (kind, is_chat), requests in groups.items():
            with blaming(", ".join(dict.fromkeys(request.task_name for request in requests))):
                if kind in (SERVED, _GENERATED):
                    for number, reply in self._replies(kind, [request.args for request in requests], is_chat):
                        keep(is_chat, kind, requests[number].args, asdict(reply))
                else:
                    self.model.set_cache_hook(SimpleNamespace(add_partial=partial(keep, is_chat)))
                    getattr(self.model, kind)(requests)

    def _replies(self, kind: str, asked: list[Any], is_chat: bool) -> Iterator[tuple[int, Reply]]:
        if kind == _GENERATED:
            return self.model.replies(asked, is_chat)
        exchanges = [self.front_end.exchange(*arguments) for arguments in asked]
        wholes = self.model.run([exchange.request() for exchange in exchanges])
        return ((number, exchanges[number].reply(whole)) for number, whole in wholes)

    def _key(self, question: Any) -> str:
        identity, context = self.identity, self._scoring_config.max_model_len
        return digest(
            [build_digest(), identity.fingerprint, identity.backend, context, vars(self.stage.chat), question]
        )
