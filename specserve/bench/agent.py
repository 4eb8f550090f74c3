"""The prompts of the agent workload: a fixed conversation, cut before each of the assistant's turns.

Its tools, calls and results are written into the messages as text. Servers render the API's `tools` each in their own
way, or drop them if the chat template has none, and would then be timed on different prompts.
"""

import json
from importlib import resources
from typing import Any

import yaml

from specserve.bench.prompt_file import Messages

_HOW_TO_CALL = 'To call a tool, reply with only <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>.'


def agent_prompts() -> list[Messages]:
    script = yaml.safe_load((resources.files("specserve.bench") / "agent.yaml").read_bytes())
    tools = "\n".join(map(json.dumps, script["tools"]))
    system = f"{script['instructions']}\n\n<tools>\n{tools}\n</tools>\n\n{_HOW_TO_CALL}"
    messages = [{"role": "system", "content": system}, *map(_message, script["turns"])]
    return [messages[:end] for end, message in enumerate(messages) if message["role"] == "assistant"]


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    match turn:
        case {"call": call}:
            return {"role": "assistant", "content": f"<tool_call>{json.dumps(call)}</tool_call>"}
        case {"result": result}:
            return {"role": "user", "content": f"<tool_response>\n{result.rstrip()}\n</tool_response>"}
        case {"answer": answer}:
            return {"role": "assistant", "content": answer}
    return {"role": "user", "content": turn["user"]}
