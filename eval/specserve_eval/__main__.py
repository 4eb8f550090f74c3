"""lm-eval's own command line, with `--model specserve` available."""

from lm_eval.__main__ import cli_evaluate

import specserve_eval.lm  # noqa: F401  registers the model

cli_evaluate()
