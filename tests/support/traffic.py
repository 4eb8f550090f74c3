"""Folders of recorded traffic, written without a server."""

import json

from specserve.files.traffic import RequestKey
from specserve.server.recording.reservoir import Reservoir


def chat_record(question, answer, **request):
    request = {"messages": [{"role": "user", "content": question}], "temperature": 0.5} | request
    return {"version": 1, "request": request, "reply": {"content": answer} if isinstance(answer, str) else answer}


def write_traffic(folder, records):
    reservoir = Reservoir(folder, 10_000, 1 << 28)
    reservoir.open()
    for number, record in enumerate(records, len(reservoir)):
        reservoir.add(RequestKey(1_700_000_000, number), json.dumps(record).encode())
    reservoir.close()
    return folder


def stored(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]
