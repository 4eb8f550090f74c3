"""What this build makes of stored files, as JSON. Only this module knows the internal names of the readers."""

import asyncio
import json
from dataclasses import asdict, is_dataclass

from specserve import LLM, SamplingParams
from specserve.config.files import read_config
from specserve.deploy.deploy_file import read_deploy_file
from specserve.deploy.state import StateFile
from specserve.deploy.traffic import Traffic
from specserve.quantization.recipe import Recipe
from specserve.server.http.keys import KeyRing
from specserve.server.settings import ServerConfig, split_settings
from specserve_eval.settings import GateSettings
from tests.deploy.test_traffic import Fleet
from tests.support.tiny_models import WORDS


def as_json(value):
    def plain(one):
        return asdict(one) if is_dataclass(one) else sorted(one) if isinstance(one, set | frozenset) else str(one)

    return json.loads(json.dumps(value, default=plain))


def settings(folder):
    def keys(name):
        ring = KeyRing(ServerConfig(api_key_file=str(folder / name)))
        callers = [ring.identify(f"Bearer {key}") for key in ("sk-one", "sk-two")]
        return [[one.name, one.highest_priority, one.requests._size, one.tokens._size] for one in callers]

    found = {
        "config.yaml": split_settings(read_config(str(folder / "config.yaml")), "the file"),
        "recipe.yaml": Recipe.read(str(folder / "recipe.yaml"), {}),
        "gate.yaml": GateSettings.read(folder / "gate.yaml", {}),
        "deploy.yaml": read_deploy_file(str(folder / "deploy.yaml"), {}),
        **{name: keys(name) for name in ("keys.yaml", "keys.txt")},
    }
    return json.loads(json.dumps(as_json(found)).replace(str(folder), "FOLDER"))


def logprobs(checkpoint):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    (output,) = LLM(checkpoint, spec_method="none", quantize_activations=False).generate(WORDS, params, use_tqdm=False)
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [round(scores[token].logprob, 4) for token, scores in pairs]


def rollout_status(deploy_file, state_file, story=None):
    """After a start of the deployment, on replicas that are stand-ins."""

    async def run():
        (entry, _), _ = read_deploy_file(str(deploy_file), {})
        await (traffic := Traffic(entry, StateFile(state_file), Fleet())).open()
        if story:
            await story(traffic)
        return as_json(traffic.status())

    return asyncio.run(run())
