"""Log output for the command line and the engine process. As a library, specserve configures none."""

import logging


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("specserve")
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
