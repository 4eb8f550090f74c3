"""A model under test. It is loaded only when it is asked something that the store cannot answer."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from lm_eval.api.instance import Instance

from specserve.config.engine import EngineConfig
from specserve.startup.model_plan import ModelPlan
from specserve_eval.build import build_digest
from specserve_eval.fingerprint import digest, identify, pin
from specserve_eval.lm import SHARING_BLOCK_SIZE, SpecserveLM, render_chat
from specserve_eval.stage import Stage
from specserve_eval.store import Store
from specserve_eval.tasks.task import Outcome, Task, blaming


class Item(NamedTuple):
    task: Task
    number: int


class Subject:
    def __init__(self, name: str, config: EngineConfig, stage: Stage, store: Store) -> None:
        self.name, self.stage, self._store = name, stage, store
        self.plan = ModelPlan.for_target(config)
        self.identity = identify(config, self.plan)
        self.tokenizer = self.plan.checkpoint.tokenizer
        self.positions = self.plan.checkpoint.model_config.rope.max_positions
        self.outcomes: dict[Item, Outcome] = {}
        self.prompt_digests: dict[Item, str] = {}  # of the tokens that the model was given
        # It is loaded many times, and its files could change in between.
        self.config = self._scoring_config = pin(config, self.plan.checkpoint, self.tokenizer.templates)

    def prepare(self, context: int, has_choices: bool) -> None:
        """Only the context can change a result, by what it cuts off. So all models of a run get the same."""
        block_size = SHARING_BLOCK_SIZE if has_choices else self.config.block_size
        self._scoring_config = replace(
            self.config.for_large_batches(), max_model_len=context, block_size=block_size, enable_prefix_caching=True
        )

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
        chat = partial(render_chat, self.tokenizer)
        asked = {item: item.task.requests(item.number, chat) for item in items if item not in self.outcomes}
        requests = [request for own in asked.values() for request in own]
        if unanswered := [request for request in requests if self.recall(_question(request)) is None]:
            self.model  # noqa: B018  loading has a progress bar of its own
            share = len(asked) / len(requests)
            done = len(self.outcomes) + share * (len(requests) - len(unanswered))
            with self.stage.progress(f"{self.name}: items", done, total) as advance:
                self._ask(unanswered, lambda: advance(share))
        for item, own in asked.items():
            for request in own:
                answer = json.loads(self.recall(_question(request)) or b"")
                request.resps.append(tuple(answer) if isinstance(answer, list) else answer)
            self.outcomes[item] = item.task.outcome(item.number, own)
            texts = ["".join(part for part in request.args if isinstance(part, str)) for request in own]
            self.prompt_digests[item] = digest([self.tokenizer.encode_with_one_bos(text) for text in texts])

    def write_answers(self, items: Sequence[Item]) -> None:
        """Has the model write the answers that scoring has not shown, all at once."""
        requests = [self._writing(item) for item in items if self.outcomes[item].answer is None]
        if unanswered := [request for request in requests if self.recall(_question(request)) is None]:
            self._ask(unanswered, lambda: None)

    def answer(self, item: Item) -> str:
        """After `write_answers`."""
        scored = self.outcomes[item].answer
        return str(json.loads(self.recall(_question(self._writing(item))) or b"")) if scored is None else scored

    def _writing(self, item: Item) -> Instance:
        """As many tokens as the expected answer has. lm-eval counts a space before that as part of it."""
        (scoring,) = item.task.requests(item.number, partial(render_chat, self.tokenizer))
        context, expected = scoring.args
        options = {"until": [], "do_sample": False, "max_gen_toks": max(1, len(self.tokenizer.encode(expected, False)))}
        return replace(scoring, request_type="generate_until", arguments=(context.rstrip(), options))

    def _ask(self, requests: list[Instance], on_answer: Callable[[], None]) -> None:
        def keep(kind: str, arguments: Any, answer: Any) -> None:
            self.remember([kind, arguments], json.dumps(answer).encode())
            on_answer()

        self.model.set_cache_hook(SimpleNamespace(add_partial=keep))
        # A second request of the same text would be sampled with another seed, and overwrite the first.
        distinct = {digest(_question(request)): request for request in requests}.values()
        for kind in dict.fromkeys(request.request_type for request in distinct):
            own = [request for request in distinct if request.request_type == kind]
            with blaming(", ".join(dict.fromkeys(request.task_name for request in own))):
                getattr(self.model, kind)(own)

    def _key(self, question: Any) -> str:
        identity, context = self.identity, self._scoring_config.max_model_len
        return digest([build_digest(), identity.fingerprint, identity.backend, context, question])


def _question(request: Instance) -> list[Any]:
    return [request.request_type, request.args]
