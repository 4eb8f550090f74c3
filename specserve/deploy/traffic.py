"""One model's variants: which gets a request, and the way from one to another."""

import asyncio
import contextlib
import hashlib
import logging
import random
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any, Protocol

from specserve.deploy.deploy_file import Exposure, ModelEntry, label_for
from specserve.deploy.judge import judge
from specserve.deploy.shadow import cast_shadow
from specserve.deploy.state import StateFile
from specserve.deploy.variant import Variant
from specserve.errors import ConfigError
from specserve.server.engine_client.request_state import RequestState

logger = logging.getLogger(__name__)

_STABLE = Exposure("stable")
_EVENTS_KEPT = 200
_MOST_LOSSES = 3  # of a canary's replicas
_LINGER_SECONDS = 10  # for calls that were being checked when their variant lost its traffic
_STUCK_SECONDS = 10  # without a token, after which a variant that was rolled back gives a reply up


class Fleet(Protocol):
    def launch(self, variant: Variant) -> Awaitable[None]: ...

    def dismiss(self, variant: Variant) -> None: ...


def _draw(user: str | None, label: str) -> float:
    """From 0 to 100. A user keeps theirs, so whoever has the canary at one step has it at the next."""
    if not user:
        return 100 * random.random()
    return int.from_bytes(hashlib.sha256(f"{label} {user}".encode()).digest()[:4]) * 100 / 2**32


def _stored(variant: Variant) -> dict[str, Any]:
    return {"name": variant.label, "settings": variant.changes, **variant.exposure._asdict()}


class Traffic:
    def __init__(self, entry: ModelEntry, state: StateFile, fleet: Fleet) -> None:
        self.entry, self._state, self._fleet = entry, state, fleet
        self._base = str(entry.settings["model"])
        self.stable = self._new_variant(label_for(self._base), None, _STABLE)
        self.challenger: Variant | None = None  # the one that `specserve rollout` has started
        self.declared = [self._new_variant(label, *variant) for label, variant in entry.variants.items()]
        self.events: list[dict[str, Any]] = []
        self._starting: Variant | None = None
        self._leaving: dict[Variant, tuple[float, bool]] = {}  # since when, and whether it was rolled back
        self._step_began, self._objection = time.monotonic(), ""
        self._restore(state.models.get(entry.name))
        if len({variant.label for variant in self.variants}) < len(self.variants):
            raise ConfigError(f"two variants of {entry.name} have the same name")

    @property
    def others(self) -> list[Variant]:
        return [*self.declared, *filter(None, [self.challenger])]

    @property
    def variants(self) -> list[Variant]:
        return [self.stable, *self.others, *self._leaving, *filter(None, [self._starting])]

    def variant(self, label: str | None) -> Variant:
        """By default the stable one."""
        by_label = {variant.label: variant for variant in (self.stable, *self.others)}
        if label is not None and label not in by_label:
            raise ConfigError(f"{self.entry.name} has no variant {label[:200]!r}; it has {', '.join(by_label)}")
        return by_label[label or self.stable.label]

    async def open(self) -> None:
        for variant in self.variants:
            await self._fleet.launch(variant)
        for variant in self.variants:
            if (fault := await variant.opened) and variant is not self.challenger:
                raise ConfigError(f"{self.entry.name}, variant {variant.label}: {fault}")
            if not fault and variant.metrics.gate.override_reason and variant is not self.challenger:
                logger.warning("%s serves without a PASS: %s", variant.label, variant.metrics.gate.override_reason)
        for variant in self.declared:
            self._check_tokens(variant)
        self._step_began = time.monotonic()

    def choose(self, user: str | None) -> Variant:
        left = 100.0
        for variant in self.others:
            mode, percent = variant.exposure
            if mode != "shadow" and variant.handles and _draw(user, variant.label) * left < 100 * percent:
                return variant
            left -= percent * (mode != "shadow")
        return self.stable

    async def start(self, label: str | None, changes: dict[str, Any], exposure: Exposure) -> None:
        """Returns once the variant takes traffic."""
        if other := self.challenger or self._starting:
            raise ConfigError(f"{self.entry.name} already has {other.label}; promote it or roll it back first")
        taken = {variant.label for variant in self.variants}
        name = label or label_for(str(changes.get("model", "variant")))
        label = next(one for one in (name, *(f"{name}-{n}" for n in range(2, len(taken) + 2))) if one not in taken)
        if exposure.mode == "rollout":
            exposure = exposure._replace(percent=self.entry.rules.steps[0])
        self._starting = variant = self._new_variant(label, changes, exposure)
        try:
            await self._fleet.launch(variant)
            seconds = self.entry.rules.start_timeout
            await asyncio.wait([variant.opened], timeout=seconds)
            if (
                fault := variant.opened.result()
                if variant.opened.done()
                else f"no replica was warm in {seconds:g} seconds"
            ):
                raise ConfigError(fault)
            self._check_tokens(variant)
            gate = variant.metrics.gate
            grounds = (
                f"the gate's plan {gate.passed_plan} passed"
                if gate.passed_plan
                else f"gate overridden: {gate.override_reason}"
            )
            self._record("started", variant, grounds, self.stable, variant)
        except ConfigError as error:
            self._fleet.dismiss(variant)
            with contextlib.suppress(ConfigError):
                self._record("refused", variant, str(error), self.stable, None)
            raise
        finally:
            self._starting = None

    def promote(self, reason: str) -> None:
        old, new = self.stable, self._require_challenger()
        if not new.handles:
            raise ConfigError(f"{new.label} has no warm replica")
        self._record("promoted", new, reason, new, None)
        new.exposure = _STABLE
        self._retire(old, is_distrusted=False)

    def roll_back(self, reason: str) -> None:
        variant = self._require_challenger()
        self._record("rolled back", variant, reason, self.stable, None)
        self._retire(variant, is_distrusted=True)

    async def undo_promotion(self, reason: str) -> None:
        """Back to the model of the deploy file."""
        if self.stable.changes is None or self._starting:
            raise ConfigError(f"{self.entry.name} has no rollout to take back")
        label = label_for(self._base)
        base = next((variant for variant in self._leaving if variant.changes is None), None)
        self._starting = variant = base or self._new_variant(label, None, _STABLE)
        try:
            if base is None:
                await self._fleet.launch(variant)
            else:
                del self._leaving[base]
            if fault := await variant.opened:
                self._fleet.dismiss(variant)
                raise ConfigError(fault)
            old, variant.exposure, variant.heir = self.stable, _STABLE, None
            self._record("rolled back", old, reason, variant, None)
            self._retire(old, is_distrusted=False)
        finally:
            self._starting = None

    def tick(self) -> None:
        now = time.monotonic()
        for variant in self.variants:
            variant.tick(floor=variant is not self.stable and variant not in self._leaving)
        for variant, (since, is_distrusted) in list(self._leaving.items()):
            variant.hand_over(self._given_up_by(variant, is_distrusted))
            if not variant.request_states and now - since > _LINGER_SECONDS:
                del self._leaving[variant]
                self._fleet.dismiss(variant)

    def review(self) -> None:
        """Moves a rollout on, or back."""
        if not (canary := self.challenger):
            return
        rules, began = self.entry.rules, self._step_began
        if canary.fault or canary.losses >= _MOST_LOSSES:
            self.roll_back(canary.fault or f"it has lost {canary.losses} replicas")
        elif canary.exposure.mode == "rollout":
            samples = (variant.evidence.since(began, variant.request_states) for variant in (canary, self.stable))
            breach, objection = judge(next(samples), next(samples), rules)
            self._objection = objection or ""
            if breach or (breach := self._stuck(canary)):
                self.roll_back(breach)
            elif not objection and canary.handles and time.monotonic() - began >= rules.step_seconds:
                self._advance(canary)

    def status(self) -> dict[str, Any]:
        split = sum(one.exposure.percent for one in self.others if one.exposure.mode != "shadow")
        variants = [
            {
                "model": self.entry.name,
                "name": variant.label,
                "system_fingerprint": variant.fingerprint,
                "mode": "starting" if variant is self._starting else variant.exposure.mode,
                "percent": max(0, 100 - split) if variant is self.stable else variant.exposure.percent,
                "gate": "PASS"
                if variant.metrics.gate.passed_plan
                else "overridden"
                if variant.metrics.gate.override_reason
                else None,
                "serving": len(variant.active),
                "spare": len(variant.handles) - len(variant.active),
                "wanted": variant.wanted,
                "note": variant.fault or (self._objection if variant is self.challenger else ""),
                "replicas": [
                    {"node": one.node, "pid": one.pid, "requests": len(one.sent), "tokens": one.stats.generated_tokens}
                    for one in variant.handles
                ],
                **variant.evidence.figures(),
            }
            for variant in self.variants
        ]
        return {"variants": variants, "events": self.events}

    def _advance(self, canary: Variant) -> None:
        before = canary.exposure
        if percent := next((step for step in self.entry.rules.steps if step > before.percent), None):
            canary.exposure = before._replace(percent=percent)
            self._record("advanced", canary, f"to {percent:g}% of the traffic", self.stable, canary)
        else:
            self.promote("it held at every step")

    def _stuck(self, canary: Variant) -> str | None:
        """Clients that wait on a dead canary send nothing more, so there may never be enough requests to count."""
        stable = self.stable.evidence.figures()["latency_p99"]
        silences = [time.monotonic() - max(one.last_token, one.arrived) for one in canary.request_states]
        if stable is not None and (longest := max(silences, default=0)) > max(3 * _STUCK_SECONDS, 10 * stable):
            return f"a request has had no token for {longest:.0f} seconds"
        return None

    @staticmethod
    def _given_up_by(variant: Variant, is_distrusted: bool) -> Callable[[RequestState], bool]:
        """A reply that has begun stays with its variant for as long as that can go on with it."""
        now = time.monotonic()
        return lambda request_state: (
            (is_distrusted or not variant.handles)
            if not request_state.first_token
            else (is_distrusted or variant.fault is not None) and now - request_state.last_token > _STUCK_SECONDS
        )

    def _retire(self, variant: Variant, is_distrusted: bool) -> None:
        variant.exposure, self._leaving[variant] = Exposure("leaving"), (time.monotonic(), is_distrusted)
        variant.heir = self.stable

    def _require_challenger(self) -> Variant:
        if self.challenger is None:
            raise ConfigError(f"{self.entry.name} has no rollout under way")
        return self.challenger

    def _check_tokens(self, variant: Variant) -> None:
        """Replies move between variants, and are compared, as token ids."""
        assert variant.model
        assert self.stable.model
        if variant.model.input_processor.tokenizer.vocab() != self.stable.model.input_processor.tokenizer.vocab():
            raise ConfigError(
                f"{variant.label} has other tokens than {self.stable.label}; deploy it as a model of its own"
            )

    def _record(self, event: str, variant: Variant, reason: str, stable: Variant, challenger: Variant | None) -> None:
        """Changes take effect only once they are on disk, but for a rollback, which must not wait for a disk."""
        when = datetime.now(UTC).isoformat(timespec="seconds")
        events = [*self.events, {"time": when, "event": event, "variant": variant.label, "reason": reason}][
            -_EVENTS_KEPT:
        ]
        stored = {"stable": _stored(stable) | _STABLE._asdict(), "challenger": challenger and _stored(challenger)}
        try:
            self._state.save(self.entry.name, {"base": self._base, **stored, "events": events})
        except ConfigError as error:
            if event != "rolled back":
                raise
            logger.error("%s", error)
        logger.info("%s, variant %s, %s: %s", self.entry.name, variant.label, event, reason)
        self.stable, self.challenger, self.events = stable, challenger, events
        self._step_began, self._objection = time.monotonic(), ""

    def _restore(self, stored: dict[str, Any] | None) -> None:
        if stored is None:
            return
        self.events = stored["events"]
        if stored["base"] != self._base:
            logger.warning("The deploy file has a new model for %s, which replaces its rollouts", self.entry.name)
            return
        stable, self.challenger = (
            self._new_variant(one["name"], one["settings"], Exposure(one["mode"], one["percent"])) if one else None
            for one in (stored["stable"], stored["challenger"])
        )
        self.stable = stable or self.stable

    def _new_variant(self, label: str, changes: dict[str, Any] | None, exposure: Exposure) -> Variant:
        return Variant(self.entry, label, changes, exposure, self._shadow)

    def _shadow(self, receiver: Variant, request_state: RequestState) -> None:
        if receiver is not self.stable:
            return
        for variant in self.others:
            if variant.exposure.mode == "shadow" and variant.handles and _draw(None, "") < variant.exposure.percent:
                cast_shadow(variant, request_state)
