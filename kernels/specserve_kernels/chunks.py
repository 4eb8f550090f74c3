"""Where a recurrent layer's stored state stands. The kernels and the KV cache manager both follow these rules.

Gated DeltaNet is computed in chunks that are aligned to absolute positions. A token's output follows from the state
at the start of its chunk and from the inputs since then, so prefill, decoding and draft tokens take the same
arithmetic. A request's slot holds one such state, at its *base*, and a ring with the inputs from there on.
"""

CHUNK = 16
# The next turn of a chat often differs in the prompt's last few tokens, where the template opened the reply. So
# during a prompt, the base stays at least this far behind.
PROMPT_LAG = 8


def base_after(last_known: int, prompt_length: int) -> int:
    """A pass moves the base forward to here, given the position of its last known token. Drafts never move it."""
    position = last_known - PROMPT_LAG if last_known < prompt_length else last_known
    return max(0, position) // CHUNK * CHUNK


def ring_size(conv_width: int, max_depth: int) -> int:
    """From the convolution's reach before the base, to the last slot of a draft tree. A prompt has no drafts."""
    return conv_width - 1 + CHUNK + max(PROMPT_LAG, 2 * max_depth)
