"""/tokenize and /detokenize, as in vLLM."""

from typing import Annotated

from pydantic import Field

from specserve.errors import RequestError
from specserve.server.api.calls import Context, Json
from specserve.server.api.chat import render
from specserve.server.api.chat_schemas import Conversation, Message
from specserve.server.api.other_fields import REFUSED_IN_PROMPTS
from specserve.server.api.schemas import Body, ListOf
from specserve.server.http.json_body import MAX_TOKENIZED
from specserve.tokenizer.long_texts import encode_in_pieces


class TokenizeBody(Conversation):
    REFUSED = REFUSED_IN_PROMPTS

    messages: ListOf[Message] = Field(default_factory=list)
    prompt: str | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    tokens: Annotated[ListOf[int], Field(max_length=MAX_TOKENIZED)]


def tokenize(body: TokenizeBody, context: Context) -> Json:
    """A text may be longer than the context: clients ask in order to find that out."""
    input_processor, is_chat = context.input_processor, "messages" in body.model_fields_set
    if is_chat == (body.prompt is not None):
        raise RequestError("give either prompt or messages", "prompt")
    text = render(body, context) if body.prompt is None else body.prompt
    add_special_tokens = body.add_special_tokens if "add_special_tokens" in body.model_fields_set else not is_chat
    if input_processor.counts_more_than(text, MAX_TOKENIZED):
        raise RequestError(f"at most {MAX_TOKENIZED} tokens can be made at once", "messages" if is_chat else "prompt")
    tokens = encode_in_pieces(input_processor.tokenizer, text, add_special_tokens)
    pieces = (
        map(input_processor.tokenizer.transformers.convert_ids_to_tokens, tokens) if body.return_token_strs else None
    )
    return {
        "count": len(tokens),
        "max_model_len": input_processor.info.limits.max_model_len,
        "tokens": iter(tokens),
        "token_strs": pieces,
    }


def detokenize(body: DetokenizeBody, context: Context) -> Json:
    context.input_processor.check_tokens(body.tokens, "tokens")
    return {"prompt": context.input_processor.tokenizer.decode(body.tokens)}
