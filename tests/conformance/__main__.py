import argparse
import sys
from pathlib import Path

from transformers.utils import logging

from tests.conformance.run import check_folder

parser = argparse.ArgumentParser(prog="make conformance", description="Compares specserve with transformers.")
parser.add_argument("folder", type=Path, help="Holds configs, tokenizers, chat templates, heads or tensor lists.")
folder = parser.parse_args().folder
logging.set_verbosity_error()

results = []
for result in check_folder(folder):
    print(f"{result.status:8}{result.kind:13}{result.name}: {result.detail}", flush=True)
    results.append(result)
if not results:
    sys.exit(f"There is nothing to check in {folder}.")
failures = sum(result.status == "FAIL" for result in results)
print(f"{len(results)} checks, of which {failures} failed.")
sys.exit(1 if failures else 0)
