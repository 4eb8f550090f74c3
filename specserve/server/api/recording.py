"""What `--record-traffic` stores of a call: one prompt with one of its replies."""

from collections.abc import Callable
from typing import Any

from specserve.engine.messages import Request, Update
from specserve.server.api.schemas import GenerationBody, SamplingFields
from specserve.server.recording.recorder import Slot

Json = dict[str, Any]

# Only fields that are named are stored, so `user`, `metadata`, `cache_salt` and unknown ones never are.
_STORED_AS_SENT = {
    *SamplingFields.model_fields.keys() - {"n", "prompt_logprobs", "max_spec_tokens"},
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
}
# The server fills these in where the client has not.
_STORED_AS_USED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "max_tokens")


class Recording:
    """Follows the first choice of one engine request. More choices would only repeat its prompt in the sample."""

    def __init__(
        self,
        slot: Slot,
        body: GenerationBody,
        request: Request,
        describe_prompt: Callable[[], Json],
        describe_reply: Callable[[Update], Json],
    ) -> None:
        self._slot, self._body, self._request = slot, body, request
        self._describe_prompt, self._describe_reply = describe_prompt, describe_reply
        self._texts: list[str] = []
        self._finish_reason: str | None = None

    def note(self, update: Update) -> None:
        if update.index == 0 and update.request_id == self._request.id:
            self._texts.append(update.text)
            self._finish_reason = update.finish_reason

    def finish(self, fingerprint: str | None) -> None:
        """Once the client has had the whole reply."""
        self._slot.fill(lambda: self._record(fingerprint))

    def _record(self, fingerprint: str | None) -> Json:
        """Its request is a body that asks for the same reply again."""
        settings = self._body.model_dump(include=_STORED_AS_SENT, by_alias=True, exclude_none=True)
        settings |= {name: getattr(self._request.params, name) for name in _STORED_AS_USED}
        whole = Update(self._request.id, 0, text="".join(self._texts), finish_reason=self._finish_reason)
        return {
            "system_fingerprint": fingerprint,
            "request": self._describe_prompt() | settings,
            "reply": self._describe_reply(whole),
        }
