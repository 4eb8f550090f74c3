"""The loop of a training: the target answers prompts until its time or the disk runs out, then the drafter learns."""

import gc
import math
import random
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from specserve.checkpoint.workspace import Workspace
from specserve.training.budget import Budget
from specserve.training.generation import Generator
from specserve.training.progress import Display, Progress, acceptance_text
from specserve.training.prompts import GivenPrompts, Prompt, Prompts
from specserve.training.replies import Reply, join_replies, split_replies
from specserve.training.trainer import Trainer

_HELD_OUT, _HELD_OUT_PROMPTS, _TRAINER = "held-out", "held-out-prompts", "trainer"
_HELD_OUT_SHARE = 0.1  # of the time for generating, at most
_SHARD_BYTES = 512 << 20  # which are in memory until they are saved
_SAVE_SECONDS = 60
_SAVING_SHARE = 0.02  # of the time for training, at most
_EVALUATIONS = 6
_EVALUATING_SHARE = 0.1  # of the time for training, at most, besides the first and the last evaluation
_WARM_UP_STEPS = 8
_DECAYING_SHARE = 0.7  # of the time for training, in which the learning rate falls to 0
_FEWEST_BATCH_TOKENS, _MOST_BATCH_TOKENS = 1024, 32768


@dataclass
class Rounds:
    workspace: Workspace
    progress: Progress
    budget: Budget
    display: Display
    prompts: Prompts
    seed: int
    max_disk: int
    epochs: float
    start_generator: Callable[[], Generator]
    start_trainer: Callable[[Sequence[Reply]], Trainer]
    _evaluate_after: float = field(default=0.0, init=False)  # by the monotonic clock

    def run(self) -> Trainer:
        while not (trainer := self._round()):
            gc.collect()  # the engine needs the trainer's memory, and a file that is still mapped keeps its disk space
            self._forget_replies()
        return trainer

    def held_out_prompts(self) -> list[Prompt]:
        return GivenPrompts.from_tensors(self.workspace.load(_HELD_OUT_PROMPTS)[0]).all

    def _round(self) -> Trainer | None:
        """Only the last round returns its trainer. The others leave theirs in the workspace."""
        if self.progress.is_generating:
            self._generate()
        replies = [reply for number in self.progress.shards for reply in self._read(f"replies-{number}")]
        trainer = self._resumed(self.start_trainer(replies))
        is_last = self.budget.generating_left <= self.progress.spent.engine_start
        with self.budget.phase("training"):
            self._train(trainer, replies, is_last)
        return trainer if is_last else None

    def _generate(self) -> None:
        self.display.show("Loading the model", self.budget.spent())
        started = time.monotonic()
        generator = self.start_generator()
        self.progress.spent.engine_start = time.monotonic() - started
        with self.budget.phase("generating"):
            if _HELD_OUT not in self.workspace:
                self._answer_held_out(generator)
            self._answer(generator)
        del generator
        gc.collect()  # the trainer needs the engine's memory
        self.progress.is_generating = False
        self._save_progress()
        self.display.say(f"The model has written {self.progress.generated_tokens:,} tokens", self.budget.spent())

    def _answer_held_out(self, generator: Generator) -> None:
        """Greedily, since a guess is then right or wrong whatever the noise."""
        prompts, deadline = self.prompts.held_out(), time.monotonic() + _HELD_OUT_SHARE * self.budget.generating_left

        def stops() -> bool:
            self.display.show("Answering held-out prompts", self.budget.spent())
            return time.monotonic() > deadline

        greedy = ((self._seed_of(-1 - number), one._replace(temperature=0.0)) for number, one in enumerate(prompts))
        answered, replies = zip(*generator.answer(greedy, stops), strict=True)
        is_written = prompts[0].opening is not None
        self.workspace.save(_HELD_OUT_PROMPTS, GivenPrompts(list(answered) if is_written else prompts).tensors())
        self.workspace.save(_HELD_OUT, join_replies(replies))

    def _answer(self, generator: Generator) -> None:
        progress, unsaved, saved_at = self.progress, list[Reply](), time.monotonic()
        room = min(self.max_disk, (shutil.disk_usage(self.workspace.out).free + progress.shard_bytes) // 2)
        unsaved_bytes = 0

        def seeded() -> Iterator[tuple[int, Prompt]]:
            for number in count(progress.next_prompt):
                progress.next_prompt = number + 1
                yield self._seed_of(number), self.prompts.for_training(number)

        def stops() -> bool:
            self.display.show(f"Generating: {progress.generated_tokens:,} tokens", self.budget.spent())
            is_full = progress.shard_bytes + unsaved_bytes + generator.unfinished_bytes >= room
            return is_full or not self.budget.generating_left

        for _, reply in generator.answer(seeded(), stops):
            if progress.shard_bytes + unsaved_bytes + reply.nbytes > room and (progress.shards or unsaved):
                continue
            unsaved.append(reply)
            unsaved_bytes += reply.nbytes
            progress.generated_tokens += reply.num_generated
            if unsaved_bytes > _SHARD_BYTES or time.monotonic() > saved_at + _SAVE_SECONDS:
                self._save_shard(unsaved)
                unsaved, unsaved_bytes, saved_at = [], 0, time.monotonic()
        if unsaved:
            self._save_shard(unsaved)

    def _train(self, trainer: Trainer, replies: Sequence[Reply], is_last: bool) -> None:
        progress, budget, save_at = self.progress, self.budget, time.monotonic() + _SAVE_SECONDS
        held_out = self._read(_HELD_OUT)
        if not progress.curve:
            self._evaluate(trainer, held_out)
        for batch in self._batches(replies):
            done, progress.num_steps = budget.training_progress, progress.num_steps + 1
            rate = min(progress.num_steps / _WARM_UP_STEPS, 1.0, (1 - done) / _DECAYING_SHARE)
            trainer.step(batch, progress.num_steps, rate)
            progress.trained_tokens += sum(reply.num_generated for reply in batch)
            progress.replies_seen += len(batch)
            self.display.show(f"Training: {progress.trained_tokens:,} tokens", budget.spent())
            if (budget.training_left if is_last else budget.training_owed) <= 0:
                break
            if done >= len(progress.curve) / _EVALUATIONS and time.monotonic() > self._evaluate_after:
                self._evaluate(trainer, held_out)
            if (started := time.monotonic()) > save_at:
                self._save_trainer(trainer)
                save_at = time.monotonic() + max(_SAVE_SECONDS, (time.monotonic() - started) / _SAVING_SHARE)
        if is_last:
            self._evaluate(trainer, held_out)
        self._save_trainer(trainer)

    def _batches(self, replies: Sequence[Reply]) -> Iterator[list[Reply]]:
        """Without end. A longer training takes larger batches."""
        progress, batch = self.progress, list[Reply]()
        planned = self.epochs * expected_tokens(progress, self.budget)
        size = min(_MOST_BATCH_TOKENS, max(_FEWEST_BATCH_TOKENS, 1.5 * math.sqrt(planned)))
        first_epoch, first = divmod(progress.replies_seen, len(replies))
        for epoch in count(first_epoch):
            order = random.Random(f"{self.seed} {progress.next_shard} {epoch}").sample(replies, len(replies))
            for reply in order[first if epoch == first_epoch else 0 :]:
                batch.append(reply)
                if (
                    len(batch) == len(replies)
                    or sum(one.num_generated for one in batch) + reply.num_generated / 2 >= size
                ):
                    yield batch
                    batch = []

    def _evaluate(self, trainer: Trainer, held_out: Sequence[Reply]) -> None:
        started = time.monotonic()
        acceptance, spent = trainer.acceptance(held_out), self.budget.spent()
        self._evaluate_after = started + (time.monotonic() - started) / _EVALUATING_SHARE
        point = {"seconds": round(spent.total), "trained_tokens": self.progress.trained_tokens}
        self.progress.curve.append(point | {"acceptance": acceptance})
        trained = f"after {self.progress.trained_tokens:,} tokens" if self.progress.num_steps else "at the start"
        self.display.say(f"Held-out acceptance by depth, {trained}: {acceptance_text(acceptance)}", spent)

    def _resumed(self, trainer: Trainer) -> Trainer:
        if _TRAINER in self.workspace:
            trainer.restore(self.workspace.load(_TRAINER)[0])
        return trainer

    def _forget_replies(self) -> None:
        progress, shards = self.progress, self.progress.shards
        progress.shards, progress.shard_bytes, progress.replies_seen, progress.is_generating = [], 0, 0, True
        self._save_progress()
        for number in shards:
            self.workspace.delete(f"replies-{number}")

    def _read(self, name: str) -> list[Reply]:
        return split_replies(self.workspace.load(name)[0])

    def _save_shard(self, replies: list[Reply]) -> None:
        progress = self.progress
        self.workspace.save(f"replies-{progress.next_shard}", join_replies(replies))
        progress.shards.append(progress.next_shard)
        progress.next_shard += 1
        progress.shard_bytes += sum(reply.nbytes for reply in replies)
        self._save_progress()

    def _save_trainer(self, trainer: Trainer) -> None:
        self.workspace.save(_TRAINER, trainer.state())
        self._save_progress()

    def _save_progress(self) -> None:
        self.budget.spent()
        self.progress.save(self.workspace)

    def _seed_of(self, number: int) -> int:
        return (self.seed << 28) + (1 << 20) + number


def expected_tokens(progress: Progress, budget: Budget) -> float:
    """That the target will have written by the end."""
    generated = budget.spent().by_phase["generating"]
    return progress.generated_tokens * (1 + budget.generating_left / max(generated, 1e-9))
