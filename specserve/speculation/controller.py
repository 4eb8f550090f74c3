"""Decides what each step may spend on drafts, and learns from what they gained.

It reads no clock. Its choices follow from the costs and outcomes that it is told.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from specserve.config.limits import Limits
from specserve.kv_cache.ops import Ints
from specserve.runner.inputs import StepInputs
from specserve.scheduler.output import SchedulerOutput
from specserve.speculation.acceptance import AcceptanceEstimator
from specserve.speculation.account import INITIAL_STEPS, Account
from specserve.speculation.budget import DraftBudget
from specserve.speculation.costs import Floats, Load, StepCost
from specserve.speculation.outcomes import DraftCounts
from specserve_kernels import records
from specserve_kernels.records import MAX_DRAFT_MASKS

_GAIN_MEMORY = 0.97  # per step
# Of one step, in the gain. A few long copies would otherwise make the tokens of the prose after them look cheap.
_MOST_TOKENS_COUNTED = 4
_RECENT_MEMORY = 0.75  # of the host's time, of the size of the drafts, and of the gain in a step without any
_SLOWEST = 3  # times its estimate. A step that takes longer has stalled, through no fault of its drafts.
_SHARED_IN_A_WAVE = 0.85  # found in simulation: more loses where drafts barely pay, and less forgoes gains
_FAR_TOO_HIGH = 1.5  # times the measured time
_FIRST_HOST_SHARE = 0.1  # of a step. It lets the estimate of the host's time grow from zero.
_LEAST_VALUE = 1e-3  # of an even share. Prices are divided by a token's value, so none may be zero.
_USUAL_REPLY, _REPLIES_REMEMBERED = 128, 12
# A device's launches are sized for the drafts that it may verify, so that bound follows what it recently did.
_LEAST_DRAFT_BOUND, _DRAFT_HEADROOM = 64, 2


@dataclass
class DraftTimes:
    """In seconds, and by drafter. On a CPU all of a drafter's time is the host's."""

    host: dict[int, float] = field(default_factory=dict)
    device: dict[int, float] = field(default_factory=dict)
    catching_up: dict[int, float] = field(default_factory=dict)  # a part of one of those
    shared_host: float = 0.0  # for planning and learning


class Controller:
    def __init__(
        self, limits: Limits, cost: StepCost, num_drafters: int, is_fixed_length: bool, is_async: bool, overlaps: bool
    ) -> None:
        """`is_fixed_length` verifies the most draft tokens that fit, whether or not they pay."""
        self.cost, self._limits, self.is_fixed_length, self._is_async = cost, limits, is_fixed_length, is_async
        self._overlaps = overlaps
        self.estimator = AcceptanceEstimator(num_drafters, limits.max_num_seqs)
        self.accounts = {drafter: Account(INITIAL_STEPS * cost.floor) for drafter in range(num_drafters)}
        self._plain_seconds = self._actual_seconds = cost.floor
        self._host_seconds = 0.0  # of a step, apart from drafting
        self._drafts_per_request = 2.0
        self._reply_lengths = deque([_USUAL_REPLY] * 2, _REPLIES_REMEMBERED)
        self._last_depth = self._last_drafts = 0

    @property
    def gain(self) -> float:
        """How much faster than plain decoding the engine has recently been."""
        return max(1.0, self._plain_seconds / self._actual_seconds)

    def plan(self, step: SchedulerOutput, inputs: StepInputs) -> DraftBudget | None:
        """Fills in the inputs for the drafts, unless there will be none."""
        in_flight_depth, in_flight_drafts = (self._last_depth, self._last_drafts) if step.is_overlapped else (0, 0)
        self._last_depth = self._last_drafts = 0
        count, spare = step.num_decodes, self._limits.max_num_batched_tokens - inputs.num_tokens
        allowances = {
            drafter: account.prefill_allowance
            for drafter, account in self.accounts.items()
            if self.is_fixed_length or account.is_enabled
        }
        if not (count and spare > 0 and allowances):
            return None

        contexts = self.cost.contexts(step.positions[:count] + 1 - step.num_evicted[:count])
        weights, even_share = self._token_values(step, contexts)
        entries = inputs.entries[:count]
        budget = DraftBudget(
            inputs=inputs,
            header=inputs.header,
            entries=entries,
            cost=self.cost,
            is_fixed_length=self.is_fixed_length,
            contexts=contexts,
            token_values=weights * even_share,
            weights=weights,
            tokens_to_come=partial(self._tokens_to_come, step),
            request_odds=self.estimator.request_odds(step.rows[:count]),
            in_flight_depth=in_flight_depth,
            in_flight_drafts=in_flight_drafts,
            allowances=allowances,
        )
        recent_drafts = min(spare, self._drafts_per_request * count)
        budget.set_price(self.cost.next_token(inputs.num_tokens + (recent_drafts if self._is_async else 0.0)))
        depths = self._max_depths(step, spare) * (entries["least_chance"] < 1)
        listed_depths = depths.tolist()
        most = min(spare, sum(listed_depths))
        if not most:
            self._drafts_per_request *= _RECENT_MEMORY
            return None

        entries["max_depth"] = depths
        entries["max_branch_nodes"] = step.max_draft_tokens[:count]
        if self._is_async and not self.is_fixed_length:
            most = min(most, max(_LEAST_DRAFT_BOUND, int(_DRAFT_HEADROOM * (recent_drafts + count))))
        inputs.header["num_drafting"] = inputs.num_drafting = count
        inputs.header["max_draft_tokens"] = inputs.max_draft_tokens = most
        inputs.header["num_ranks"] = 1 if self.is_fixed_length else records.MAX_RANKS
        inputs.calibration = self.estimator.calibration()
        inputs.max_depth, inputs.max_nodes = max(listed_depths), 1
        self._last_depth, self._last_drafts = inputs.max_depth, most
        return budget

    def replace_model(self, number: int, has_model: bool) -> None:
        """What it has learned of the target's costs still holds. The chances of all drafters are learned anew."""
        self.accounts.pop(number, None)
        if has_model:
            self.accounts[number] = Account(INITIAL_STEPS * self.cost.floor)
        self.estimator = AcceptanceEstimator(len(self.accounts), self._limits.max_num_seqs)
        self._plain_seconds = self._actual_seconds = self.cost.floor

    def note_reply(self, length: int) -> None:
        if length > 1:
            self._reply_lengths.append(length)

    def note_host_time(self, seconds: float) -> None:
        """What the host spent on a step, apart from drafting and from waiting."""
        seconds = min(seconds, _SLOWEST * max(self._host_seconds, _FIRST_HOST_SHARE * self.cost.floor))
        self._host_seconds += (1 - _RECENT_MEMORY) * (seconds - self._host_seconds)

    def observe(
        self,
        step: SchedulerOutput,
        verify_seconds: float,
        budget: DraftBudget | None,
        counts: DraftCounts,
        times: DraftTimes,
    ) -> tuple[float, float]:
        """Learns from a committed step. Returns what its tokens took, and would have taken without speculation."""
        count = step.num_decodes
        if not count:
            # A prompt's tokens are a little cheaper than a draft's, so they correct only a price that is far too high.
            prompts = Load(float(step.num_tokens.sum()))
            if self.cost.seconds(prompts) > _FAR_TOO_HIGH * verify_seconds:
                self.cost.observe(prompts, verify_seconds)
            return 0.0, 0.0
        contexts = budget.contexts if budget else self.cost.contexts(step.positions[:count] - step.num_evicted[:count])
        keys, num_drafts = sum(contexts.tolist()), len(counts.verified_entries)
        plain = Load(count, keys, keys)
        load = (
            Load(count + num_drafts, keys, keys + sum(contexts[counts.verified_entries].tolist()))
            if num_drafts
            else plain
        )
        if count == len(step.rows):
            self.cost.observe(load, verify_seconds)
            verify_seconds = min(verify_seconds, _SLOWEST * self.cost.seconds(load))
        else:  # it also had a prefill, and its time says little
            verify_seconds = self.cost.seconds(load)
        # As a share of the measured time, so that a machine that slows down does not look like a loss.
        plain_verify = verify_seconds * self.cost.seconds(plain) / self.cost.seconds(load)
        plain_step = self._step_seconds(plain_verify)

        device = verify_seconds + sum(times.device.values())
        host = sum(times.host.values()) + times.shared_host
        actual = self._step_seconds(device, host)
        without = plain_step * (1 + len(counts.accepted_entries) / count)
        self._settle_accounts(
            budget,
            counts,
            times,
            plain_step,
            per_draft_token=(self._step_seconds(verify_seconds) - plain_step) / max(1, num_drafts),
            host_share=(actual - self._step_seconds(device)) / host if host else 0.0,
        )
        weight = min(1.0, _MOST_TOKENS_COUNTED * plain_step / without)
        # A high gain makes tokens look too cheap to draft, so steps that then go without drafts must soon correct it.
        memory = _GAIN_MEMORY if num_drafts else _RECENT_MEMORY
        self._plain_seconds = memory * self._plain_seconds + weight * without
        self._actual_seconds = memory * self._actual_seconds + weight * (actual - sum(times.catching_up.values()))
        if budget:
            self._drafts_per_request += (1 - _RECENT_MEMORY) * (num_drafts / count - self._drafts_per_request)
        return actual, without

    def _settle_accounts(
        self,
        budget: DraftBudget | None,
        counts: DraftCounts,
        times: DraftTimes,
        plain_step: float,
        per_draft_token: float,
        host_share: float,
    ) -> None:
        """`host_share` is how much of the host's time for drafts has lengthened the step."""
        if self.is_fixed_length:
            return
        if not budget:
            for account in self.accounts.values():
                account.settle(plain_step)
            return
        verified = gained = [0] * len(self.accounts)
        if len(counts.verified_drafters):
            verified = np.bincount(counts.verified_drafters, minlength=len(verified)).tolist()
            gained = np.bincount(
                counts.accepted_drafters, budget.weights[counts.accepted_entries], len(gained)
            ).tolist()
        # Only a drafter that has run is charged for the planning, or an idle one would never be asked again.
        active = [drafter for drafter in budget.allowances if verified[drafter]] or [*budget.allowances]
        for drafter, account in self.accounts.items():
            host = times.host.get(drafter, 0.0) + (times.shared_host / len(active) if drafter in active else 0.0)
            spent = times.device.get(drafter, 0.0) + host_share * host + verified[drafter] * per_draft_token
            invested = times.catching_up.get(drafter, 0.0)
            account.settle(plain_step, gained[drafter] * plain_step / len(budget.weights), spent - invested, invested)

    def _step_seconds(self, device: float, further_host: float = 0.0) -> float:
        """With overlap scheduling, the device works while the host prepares the next step."""
        host = self._host_seconds + further_host
        return max(device, host) if self._overlaps else device + host

    def _max_depths(self, step: SchedulerOutput, spare: int) -> Ints:
        count = step.num_decodes
        room = np.minimum(step.limits, step.capacities) - 1 - step.positions
        depths: Ints = np.minimum(step.max_draft_tokens, room)[:count]
        if self.is_fixed_length:
            depths = np.minimum(depths, -(-spare // count))
        if step.has_constraints:  # each node takes a mask, which the host has to compute
            share = max(1, min(spare, MAX_DRAFT_MASKS) // count)
            depths = np.where(step.is_constrained[:count], np.minimum(depths, share), depths)
        return depths

    def _token_values(self, step: SchedulerOutput, contexts: Floats) -> tuple[Floats, float]:
        """Each request's weight, and the seconds that an accepted token of weight 1 saves."""
        weights = np.ones(step.num_decodes)
        if self.is_fixed_length:
            return weights, np.inf
        # A draft also delays the requests that are still in their prefill.
        size, keys = len(step.rows), sum(contexts.tolist())
        even_share = self._step_seconds(self.cost.seconds(Load(size, keys, keys))) / size
        if step.is_last_batch and size > 1:
            weights = self._values_in_a_last_batch(step, keys / size) / even_share
        return weights, even_share / self.gain

    def _values_in_a_last_batch(self, step: SchedulerOutput, context: float) -> Floats:
        """A wave ends with its slowest request, so the aim is no longer tokens a second.

        A token sooner takes a request out of its last step, in which only those behind it are left. That saves the
        whole step for the last request, and little for the others. Requests that may yet change places, by chance
        or by drafts, are peers and share what their leaving saves.
        """
        size, to_come = len(step.rows), self._tokens_to_come(step)
        is_certain = to_come == (step.max_computed - step.positions)[: step.num_decodes]
        # The factor by which drafts can close a gap. A length that is only estimated may also be off by two.
        reach = np.where(is_certain, self.gain**2, 2 * self.gain**2)
        chance, ordered = 1 + np.sqrt(to_come), np.sort(to_come)
        behind = size - np.searchsorted(ordered, to_come * reach + chance, side="right")
        with_peers = size - np.searchsorted(ordered, to_come / reach - chance)
        sizes = np.stack([behind, with_peers - 1, with_peers]).astype(np.float64)
        without_peers, without_it, whole = self._batch_seconds(sizes, context)
        own, shared = whole - without_it, (whole - without_peers) / (with_peers - behind)
        # Peers advance only as fast as the least lucky of them, which takes part of what they share.
        values: Floats = np.maximum(own + _SHARED_IN_A_WAVE * (shared - own), _LEAST_VALUE * whole.max() / size)
        return values

    def _batch_seconds(self, sizes: Floats, context: float) -> Floats:
        """Of plain steps with so many requests."""
        cost = self.cost
        device = cost.matmuls(sizes) + sizes * context * (cost.per_key + cost.per_pair)
        seconds: Floats = np.maximum(device, self._host_seconds) if self._overlaps else device + self._host_seconds
        return np.where(sizes > 0, seconds, 0.0)

    def _tokens_to_come(self, step: SchedulerOutput) -> Floats:
        """As in the recent replies that got this far. One that has outlasted them is taken to go on as long again."""
        generated = (step.lengths - step.prompt_lengths)[: step.num_decodes]
        rests = np.maximum(np.array(self._reply_lengths) - generated[:, None], 0)
        expected = np.maximum(generated, rests.sum(axis=1) / np.maximum(np.count_nonzero(rests, axis=1), 1))
        to_come: Floats = np.minimum(expected, (step.max_computed - step.positions)[: step.num_decodes])
        return to_come
