"""Which replica gets a call: the one that would have least to compute before and beside it."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from specserve.engine.messages import Request
from specserve.server.engine_client.dispatcher import EngineHandle
from specserve.server.engine_client.request_state import RequestState

_BLOCK = 16
_CHOICE_IN_TOKENS = 32  # what running beside one more reply costs, as tokens of prompt


@dataclass(eq=False)
class Replica(EngineHandle):
    node: str = ""
    pid: int = 0
    device_bytes: int = 0
    cache_tokens: int = 0
    # The blocks that it has been sent, the oldest first: a guess at its prefix cache that needs no messages.
    seen: OrderedDict[int, None] = field(default_factory=OrderedDict)

    @property
    def name(self) -> str:
        return f"replica {self.pid} on node {self.node[:8]}"

    @property
    def backlog(self) -> int:
        return sum(
            one.prompt_tokens * (not one.first_token) + _CHOICE_IN_TOKENS * one.open_choices for one in self.sent
        )

    def cached(self, blocks: Sequence[int]) -> int:
        return _BLOCK * next((place for place, block in enumerate(blocks) if block not in self.seen), len(blocks))

    def remember(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # as in the engine, a prefix outlives its continuations
            self.seen[block] = None
            self.seen.move_to_end(block)
        while len(self.seen) * _BLOCK > self.cache_tokens:
            self.seen.popitem(last=False)


def _blocks(request: Request) -> list[int]:
    chain = [hash(request.scope)]
    for start in range(0, len(request.prompt) - _BLOCK + 1, _BLOCK):
        chain.append(hash((chain[-1], *request.prompt[start : start + _BLOCK])))
    return chain[1:]


def by_prefix_and_load(request_state: RequestState, replicas: Sequence[Replica]) -> Replica:
    blocks = _blocks(request_state.requests[0])
    # A hit counts twice: it spares this call's wait, and that of the calls behind it.
    best = min(replicas, key=lambda replica: (replica.backlog - 2 * replica.cached(blocks), len(replica.seen)))
    best.remember(blocks)
    return best
