"""The Responses API's `truncation: "auto"`."""

from bisect import bisect_left

from specserve.errors import ContextError
from specserve.server.api.calls import Context
from specserve.server.api.chat import render
from specserve.server.api.chat_schemas import ChatBody


def truncated(body: ChatBody, context: Context) -> ChatBody:
    """Without as few of its oldest turns as it takes to fit. System messages and the last turn always stay."""
    input_processor, messages = context.input_processor, body.messages
    room = input_processor.info.limits.max_model_len - (body.max_tokens or max(1, body.min_tokens or 0))
    # A turn begins with the user, so no result of a tool loses its call.
    starts = [0, *[place for place, message in enumerate(messages) if message.role == "user"][1:]]

    def from_turn(start: int) -> ChatBody:
        instructions = [message for message in messages[:start] if message.role in ("system", "developer")]
        return body.model_copy(update={"messages": instructions + messages[start:]})

    def fits(start: int) -> bool:
        try:
            return len(input_processor.encode(render(from_turn(start), context), False, "messages")) <= room
        except ContextError:
            return False

    return body if fits(0) else from_turn(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])
