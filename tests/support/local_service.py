"""The real routes in this process, on an engine that steps in the event loop, or on a script in its place."""

import asyncio
import time
from contextlib import contextmanager

import anthropic
import openai
from starlette.testclient import TestClient

from specserve.server.app import create_app
from specserve.server.http.errors import ApiError
from specserve.server.monitoring.metrics import GateStatus, Metrics
from specserve.server.served_model import ServedModel
from specserve.server.service import Service
from specserve.server.settings import ServerConfig
from tests.support.servers import MODEL_NAME


class LocalService(Service):
    """With `script` set, each choice is that text and an end token, committed `chunk` tokens at a time."""

    script, chunk = None, 1
    is_paced = False  # for streams only: each update waits until the last has been taken, so that none are joined

    def __init__(self, rig, **settings):
        super().__init__(config := ServerConfig(**settings), [MODEL_NAME])
        self.rig, self.seen = rig, []
        self._model = ServedModel(
            MODEL_NAME, config, rig.input_processor, self, Metrics(MODEL_NAME, GateStatus()), True, 64
        )

    models = property(lambda self: [self._model])
    metrics = property(lambda self: [self._model.metrics])

    def choose(self, name, user):
        return self._model

    def run(self): ...
    def check_health(self): ...
    def reset_prefix_cache(self): ...
    def device_bytes(self):
        return 0

    def submit(self, state):
        self.seen += state.requests
        self._task = asyncio.create_task(self._deliver(state))
        # Or a fault in it would leave the test waiting for ever.
        self._task.add_done_callback(lambda task: state.fail(ApiError(500, f"the reply has not ended: {task!r}")))

    def withdraw(self, state):
        self._task.cancel()
        self.rig.engine.cancel({request.id for request in state.requests})

    async def _deliver(self, state):
        state.start()
        for request in state.requests:
            for update in self._stepped(request) if self.script is None else self._scripted(request):
                state.deliver(update, time.monotonic())
                for _ in range(3):  # long enough for the stream to take it
                    await asyncio.sleep(0)
                while self.is_paced and state.has_unsent:
                    await asyncio.sleep(0.001)

    def _stepped(self, request):
        self.rig.engine.add(request)
        while not self.rig.engine.is_idle:
            yield from self.rig.step()

    def _scripted(self, request):
        engine = self.rig.engine
        tokens = [*engine.tokenizer.encode(self.script, False), min(engine.info.eos_tokens)]
        replies = [self.rig.reply(request, index) for index in request.choices]
        for start in range(0, len(tokens), self.chunk):
            for reply in replies.copy():
                yield (update := reply.commit(tokens[start : start + self.chunk], []))
                if update.finish_reason:
                    replies.remove(reply)


@contextmanager
def local_service(rig, **settings):
    service = LocalService(rig, **settings)
    with service.recorders.running(), TestClient(create_app(service), base_url="http://127.0.0.1") as service.http:
        service.client = openai.OpenAI(
            base_url="http://127.0.0.1/v1", api_key="-", http_client=service.http, max_retries=0
        )
        service.anthropic = anthropic.Anthropic(
            base_url="http://127.0.0.1", api_key="-", http_client=service.http, max_retries=0
        )
        yield service
