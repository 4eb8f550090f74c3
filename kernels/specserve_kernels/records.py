"""The records that the host and the step ops share. Each is a run of 32-bit words.

The CPU kernels declare the same fields in csrc/records.h, and the Triton kernels take their offsets from here.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Records = NDArray[np.void]

MAX_DEPTH = 64  # of a tree, and the most of its nodes in one pass
MAX_END_TOKENS = 4  # of a request that its drafts avoid; any further one only wastes a draft token
MAX_LOGPROBS = 20
MAX_OFFERS = 128  # from the host, for one request in one step
MAX_DRAFT_MASKS = 1024  # in one step, beside one mask for each request
MAX_RANKS = 3  # a model drafts its first choice and two runners-up
OUTLOOK = 3

_INT, _FLOAT, _LONG = np.int32, np.float32, np.uint64


def _record(**fields: Any) -> np.dtype[np.void]:
    return np.dtype([(name, *kind) if isinstance(kind, tuple) else (name, kind) for name, kind in fields.items()])


# A running request's row of the persistent batch. `SamplingRule` explains the sampling fields.
REQUEST = _record(
    key=_LONG,
    biases=_LONG,  # the address of the biased tokens, which their values follow
    early_banned=_LONG,  # an address
    num_computed=_INT,  # only the device changes it after admission
    prompt_length=_INT,
    num_biases=_INT,
    num_early_banned=_INT,
    banned_until=_INT,
    top_k=_INT,
    temperature=_FLOAT,
    top_p=_FLOAT,
    min_p=_FLOAT,
    inverse_temperature=_FLOAT,  # 0 for greedy sampling
    min_p_gap=_FLOAT,  # how far min-p lets a score lie below the best
    repetition_penalty=_FLOAT,
    frequency_penalty=_FLOAT,
    presence_penalty=_FLOAT,
    num_logprobs=_INT,  # of top tokens; -1 for no logprobs at all
    num_prompt_logprobs=_INT,
    end_tokens=(_INT, MAX_END_TOKENS),  # padded with -1
)

STEP = _record(
    num_entries=_INT,
    num_drafting=_INT,  # the first so many entries have a draft tree
    max_draft_tokens=_INT,  # that the target verifies, of all entries together
    width=_INT,  # nodes of one tree that a draft model reads in one pass
    num_ranks=_INT,  # of the draft model's guesses after each node
    num_moves=_INT,  # counted by `accept`
)

# One request's part in a step.
ENTRY = _record(
    request=_INT,
    num_tokens=_INT,  # known tokens to compute
    first_output=_INT,  # the first position whose logits are needed
    num_evicted=_INT,
    limit=_INT,  # no position from here on is computed
    capacity=_INT,  # positions that its KV blocks cover
    is_constrained=_INT,
    max_depth=_INT,  # also the most nodes that the target verifies
    max_branch_nodes=_INT,  # off the trunk
    drafter_start=_INT,  # the first token that the draft model has not read; -1 if it sits this step out
    first_offer=_INT,
    num_offers=_INT,
    least_chance=_FLOAT,  # of a node that is worth verifying
    least_gain=_FLOAT,  # in tokens, of a node that is worth a pass of the draft model
    lookup_odds=_FLOAT,  # this request's correction of each drafter's odds
    model_odds=_FLOAT,
    outlook=(_FLOAT, OUTLOOK),  # equally likely chances that the draft model's next guess is right
)

# A guess from a drafter on the host. It may be for a position that a step in flight has filled since.
OFFER = _record(
    token=_INT,
    position=_INT,
    parent=_INT,  # among the entry's offers; -1 for the last token that the host knows
    drafter=_INT,
    confidence=_FLOAT,
    odds=_FLOAT,
    node=_INT,  # set by `start_trees`; -1 if it got none
)

TREE = _record(
    num_nodes=_INT,
    root=_INT,  # the position of the request's last token, which is node 0
    max_depth=_INT,  # as the request's true length and its blocks allow
    max_branch_nodes=_INT,
    drafter_tip=_INT,  # the last node of the draft model's trunk
    drafter_branch_nodes=_INT,
    gain=_FLOAT,  # tokens that the draft model's next pass is expected to add
)

# A node's KV lies at the root's position plus its slot. On the trunk, which is the likeliest path, the slot is the
# depth, so an accepted node is already in place. The other nodes take the slots after `max_depth`.
NODE = _record(
    token=_INT,
    parent=_INT,
    depth=_INT,
    drafter=_INT,  # the one that was surest of it
    cell=_INT,  # of the calibration table, for the guess that made this node
    estimate=_FLOAT,  # that guess's calibrated chance, given its parent
    share=_FLOAT,  # the same after all guesses; 0 where the node only records a second guess of a sibling's token
    chance=_FLOAT,  # that it and all its ancestors are right
    rival=_FLOAT,  # the highest share among its children
    order=_INT,  # among the nodes of the pass that is being prepared; -1 if it is not in that pass
    slot=_INT,  # in that pass
    drafter_slot=_INT,  # -1 until the draft model has read it
    outcome=_INT,  # the flags below
)
VERIFIED, ACCEPTED, RIGHT, WRONG = 1, 2, 4, 8

# The calibration table has a factor on the odds for each drafter, rank, relation and band of confidence.
ALONE, AGREED, DISPUTED = RELATIONS = range(3)  # what other drafters have guessed for the same place
CONFIDENCE_BANDS = 16
CELLS_PER_RANK = len(RELATIONS) * CONFIDENCE_BANDS
CELLS_PER_DRAFTER = MAX_RANKS * CELLS_PER_RANK
SUREST = 0.99
LEAST_SHARE = 1e-6

BATCH = _record(
    num_spans=_INT,
    max_nodes=_INT,  # of all spans together
    next_output=_INT,  # the first whose logits have not been computed
)

# One entry's tokens in one forward pass: known tokens, then nodes of its tree.
SPAN = _record(
    request=_INT,
    start=_INT,  # so `start + num_known - 1` is the position of the tree's root
    num_known=_INT,
    num_masks=_INT,  # the last so many known tokens are replaced by the mask token
    num_outputs=_INT,  # the last so many known tokens need logits, and so does each node
    num_nodes=_INT,
    depth=_INT,  # of its deepest node
    num_evicted=_INT,
    first_token=_INT,  # these two are set by `lay_out`
    first_output=_INT,
)

# A token of a batch that needs logits.
OUTPUT = _record(
    span=_INT,
    node=_INT,  # 0 for a known token
    position=_INT,  # of the token that the logits are for
    num_history=_INT,  # committed tokens before that one; the node's path follows them
)

# The confidence is the token's share of the softmax over the noisy scores. With top-p, it may be less.
CHOICE = _record(token=_INT, confidence=_FLOAT)
NAN_CONFIDENCE = -1.0  # for logits that hold a NaN. The token is then a valid id, and means nothing.

SCORE = _record(
    token=_INT,
    logprob=_FLOAT,
    rank=_INT,
    top_tokens=(_INT, MAX_LOGPROBS),
    top_logprobs=(_FLOAT, MAX_LOGPROBS),
)

RESULT = _record(
    num_known=_INT,  # known tokens that were computed; 0 if the entry had reached its limit or its capacity
    num_sampled=_INT,
    ends_in_nan=_INT,
    num_drafter_kept=_INT,  # accepted nodes whose KV the draft model already has in place
    first_output=_INT,
)
SAMPLED = _record(token=_INT, output=_INT)
