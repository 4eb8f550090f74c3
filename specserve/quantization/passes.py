"""The passes over a model that a recipe takes.

Plain quantization is one pass. High effort first measures the model's gradients. A target begins with a pass in 4
bits, measures from it how sensitive the model is to each matrix, and then quantizes again with that knowledge.
"""

import logging
import math
from dataclasses import replace
from functools import cached_property

import torch

from specserve.checkpoint.workspace import Workspace
from specserve.config.limits import size_text
from specserve.errors import QuantizationError
from specserve.quantization.progress import progress_bar
from specserve.quantization.recipe import Recipe
from specserve.quantization.texts import Texts
from specserve_quant import bit_widths
from specserve_quant.job import Job
from specserve_quant.output_gradients import OutputGradients
from specserve_quant.quantizer import Quantizer
from specserve_quant.sensitivity import Sensitivity
from specserve_quant.stored_model import StoredModel
from specserve_quant.whole_model import Divergence

logger = logging.getLogger(__name__)


def validation_kl(stored: StoredModel) -> float | None:
    """It is measured only with max_kl."""
    return float(stored.load("kl")[1][0]) if "kl" in stored else None


class Passes:
    def __init__(self, job: Job, recipe: Recipe, workspace: Workspace, texts: Texts, shows_progress: bool) -> None:
        self._job, self._recipe, self._workspace, self._texts = job, recipe, workspace, texts
        self._shows_progress = shows_progress
        self._first = StoredModel(replace(job, keeps_noise=True), workspace, "first-")
        self._sensitivity = Sensitivity(self._first)

    def run(self) -> Quantizer:
        recipe = self._recipe
        if not recipe.has_target:
            return self._quantize_in_full(StoredModel(self._job, self._workspace))
        logger.info("A first pass shows how much each matrix loses")
        first = self._quantize(Quantizer(self._first), self._texts.calibration)
        if recipe.max_kl is not None:
            return self._reach_kl(first, recipe.max_kl)
        return self._attempt(0, bit_widths.choose(self._ranked, self._spare_bytes, math.inf))

    def _reach_kl(self, first: Quantizer, max_kl: float) -> Quantizer:
        """The smallest attempt that is measured to be within the limit wins."""
        kl = self._kl_bound(first)
        if kl <= max_kl and self._recipe.effort != "high":
            return first
        search, best = bit_widths.KlSearch(self._ranked, self._spare_bytes, max_kl, kl), None
        for number, chosen in enumerate(iter(search.next_choice, None)):
            attempt = self._attempt(number, chosen)
            search.note(chosen, kl := self._kl_bound(attempt))
            if not kl <= max_kl:
                attempt.stored.discard()
                continue
            if best:
                best.stored.discard()
            best = attempt
        if best is None:
            reach = "that max_size allows" if len(search.most) < len(self._ranked) else "in 8 bits"
            raise QuantizationError(f"max_kl is {max_kl:g}, but even the model {reach} has a KL of {kl:.3g}")
        return best

    def _attempt(self, number: int, chosen: list[bit_widths.Upgrade]) -> Quantizer:
        job = bit_widths.upgraded(self._job, chosen)
        size = bit_widths.size_in_4_bits(job) + sum(upgrade.extra_bytes for upgrade in chosen)
        logger.info("Quantizing with %d matrices in 8 bits, which takes %s", len(job.in_8_bits), size_text(size))
        stored = StoredModel(job, self._workspace, f"attempt-{number}-")
        return Quantizer(stored) if "kl" in stored else self._quantize_in_full(stored)

    @cached_property
    def _ranked(self) -> list[bit_widths.Upgrade]:
        self._measure("Measuring sensitivity", self._sensitivity, self._texts.calibration)
        return bit_widths.upgrades(self._job, self._sensitivity.kl_by_matrix())

    @cached_property
    def _spare_bytes(self) -> float:
        return (self._recipe.max_size or math.inf) - bit_widths.size_in_4_bits(self._job)

    @cached_property
    def _divergence(self) -> Divergence:
        return Divergence(self._job.source, self._texts.validation)

    def _kl_bound(self, quantizer: Quantizer) -> float:
        """Other text of the same kind gives a little more or less, so one standard error is added."""
        stored = quantizer.stored
        if "kl" not in stored:
            stored.save("kl", {}, self._divergence.of(stored.layer_weights, stored.head()))
        mean, error = stored.load("kl")[1]
        logger.info("The KL on calibration text that was set aside is %.4f, give or take %.4f", mean, error)
        return float(mean + error)

    def _measure(self, label: str, measurement: Sensitivity | OutputGradients, windows: torch.Tensor) -> None:
        if not measurement.is_measured:
            with progress_bar(self._shows_progress) as bar:
                task = bar.add_task(label, total=len(windows))
                for count in measurement.measure(windows, self._recipe.seed):
                    bar.advance(task, count)

    def _quantize_in_full(self, stored: StoredModel) -> Quantizer:
        """With the effort that the recipe asks for."""
        if self._recipe.effort != "high":
            return self._quantize(Quantizer(stored), self._texts.calibration)
        gradients = OutputGradients(StoredModel(self._job, self._workspace, "gradient-"))
        self._measure("Measuring gradients", gradients, self._texts.extended)
        job = replace(stored.job, method=stored.job.method.at_high_effort())
        quantizer = Quantizer(StoredModel(job, self._workspace, stored.prefix), gradients)
        return self._quantize(quantizer, self._texts.extended)

    def _quantize(self, quantizer: Quantizer, calibration: torch.Tensor) -> Quantizer:
        layers, done = len(self._job.source.config.layers), len(quantizer.reports())
        if done:
            logger.info("Resuming after %d of %d layers", done, layers)
        with progress_bar(self._shows_progress) as bar:
            task = bar.add_task("Quantizing", total=layers, completed=done)
            for number, report in enumerate(quantizer.run(calibration, self._texts.held_out), done + 1):
                bar.advance(task)
                raised = f", damping raised to {report.raised_damping:g}" if report.raised_damping else ""
                if self._shows_progress:
                    bar.console.print(f"Layer {number}/{layers}: error {report.error:.2%}{raised}", highlight=False)
        return quantizer
