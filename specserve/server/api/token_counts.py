"""The length of a chat's prompt, which may exceed the context: clients ask in order to find that out."""

from specserve.errors import RequestError
from specserve.server.api.calls import Context
from specserve.server.api.chat import render
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.http.json_body import MAX_TOKENIZED
from specserve.tokenizer.long_texts import encode_in_pieces


def count_up_to(chat: ChatBody, context: Context, limit: int) -> int:
    """A count above the limit may be less than the true one."""
    input_processor, text = context.input_processor, render(chat, context)
    return input_processor.counts_more_than(text, limit) or len(
        encode_in_pieces(input_processor.tokenizer, text, False)
    )


def count_tokens(chat: ChatBody, context: Context, param: str) -> int:
    chat.functions()  # refuses the tools that a generation would refuse
    if (count := count_up_to(chat, context, MAX_TOKENIZED)) > MAX_TOKENIZED:
        raise RequestError(f"at most {MAX_TOKENIZED} tokens can be counted at once", param)
    return count
