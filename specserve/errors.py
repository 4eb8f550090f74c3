class ConfigError(ValueError):
    """A setting is invalid, or does not fit the model or the machine."""


class GateError(ValueError):
    """The gate cannot reach a verdict on these models and tasks, or refuses to let a model serve."""


class RequestError(ValueError):
    """A request is invalid. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextError(RequestError):
    """A request does not fit the context."""

    def __init__(self, demand: str, context: int, param: str) -> None:
        # Clients recognize this fault by OpenAI's opening words.
        super().__init__(f"This model's maximum context length is {context} tokens, but {demand}.", param)


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged, or uses something that specserve does not support."""


class TrainingError(ValueError):
    """The training of a drafter cannot start or go on: the cause is in its output folder, its data or the machine."""


class QuantizationError(ValueError):
    """A quantization cannot start or go on: the cause is in its output folder, its model or its calibration."""
