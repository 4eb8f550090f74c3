"""What the tuner needs to know of a kernel with given shapes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, Self, TypeVar

Config = TypeVar("Config", bound=tuple[Any, ...])  # a named tuple of numbers


class Trial(ABC, Generic[Config]):
    """It runs on random operands of its own, which exist from `set_up` on. Making one costs nothing."""

    key: str  # the same for all that launch the same kernels
    num_timed: int

    @abstractmethod
    def candidates(self, max_num_tokens: int) -> list[Config]:
        """The first is the default."""

    @property
    @abstractmethod
    def safe(self) -> Config:
        """The plainest configuration. It serves any number of tokens, and its bits are those that all must give."""

    @abstractmethod
    def set_up(self, alike: Sequence[Self], max_num_tokens: int) -> None:
        """`alike` are the step's trials with this key."""

    @abstractmethod
    def load(self, max_num_tokens: int) -> None:
        """Prepares the operands for a launch of this size."""

    def load_for_timing(self, max_num_tokens: int) -> None:
        """Where the usual batch is not the one that tests the most."""

    @abstractmethod
    def launch(self, config: Config, max_num_tokens: int) -> None: ...

    @abstractmethod
    def launch_for_timing(self, config: Config, max_num_tokens: int) -> None:
        """Makes `num_timed` launches."""

    @abstractmethod
    def error_of_safe(self, launch_safe: Callable[[int], None]) -> float:
        """Keeps the safe configuration's result, and returns its distance from torch's, in tolerances."""

    @abstractmethod
    def has_the_safe_bits(self, max_num_tokens: int) -> bool:
        """After `load` and `launch`."""
