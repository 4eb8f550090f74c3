"""/v1/chat/completions."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from specserve.engine.messages import Update
from specserve.server.calls import Call, Json, finite
from specserve.server.schemas import ChatBody

if TYPE_CHECKING:
    from specserve.engine.intake import Intake


class ChatCall(Call):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, intake: "Intake", model_name: str, api_key: str = "") -> None:
        super().__init__(body, intake, model_name, api_key)
        text = intake.render_chat(
            [message.model_dump() for message in body.messages],
            body.chat_template_kwargs,
            tools=body.tools or None,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
        )
        prompt = intake.encode(text, add_special_tokens=False, param="messages")
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        self._add_request(prompt, "messages", body.max_completion_tokens or body.max_tokens, None, logprobs=logprobs)

    def _whole_choice(self, update: Update) -> Json:
        message = {"role": "assistant", "content": update.text, "refusal": None}
        return {"message": message, "logprobs": self._logprobs(update), **self._ending(update)}

    def _chunk_choices(self, update: Update, is_first: bool, even_if_empty: bool) -> Iterator[Json]:
        if is_first:
            yield {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        if update.text or update.scores or even_if_empty:
            yield {"delta": {"content": update.text}, "logprobs": self._logprobs(update), "finish_reason": None}
        if update.finish_reason:
            yield {"delta": {}, "logprobs": None, **self._ending(update)}

    def _logprobs(self, update: Update) -> Json | None:
        content = [
            self._token(score.token, score.logprob) | {"top_logprobs": [self._token(*entry) for entry in score.top]}
            for score in update.scores
        ]
        return {"content": content, "refusal": None} if content else None

    def _token(self, token: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="backslashreplace"), "logprob": finite(logprob), "bytes": list(raw)}
