"""Writes made-up requests without answers: `python -m tests.measurements.unlabelled_prompts FOLDER`."""

import json
import random
import sys
from pathlib import Path

COUNT = 300
NAMES = ["Ana", "Ben", "Chen", "Dara", "Emil", "Fatima", "Goran", "Hana", "Ivan", "Jade", "Kofi", "Lena", "Omar"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Denver", "Osaka", "Porto", "Quito", "Dublin", "Accra", "Turin", "Hanoi"]
JOBS = ["nurse", "pilot", "baker", "teacher", "lawyer", "chemist", "driver", "farmer", "painter", "dentist"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def tool(name, description, /, **properties):
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": schema(**properties)},
    }


TOOLS = [
    tool("get_weather", "Get the weather forecast for a city.", city=STRING, days=INTEGER),
    tool("book_table", "Book a table in a restaurant.", name=STRING, people=INTEGER),
    tool("find_flights", "Find flights between two cities.", origin=STRING, destination=STRING),
]
REQUESTS = (
    "What will the weather be in {city} for the next {number} days?",
    "Give me the {number}-day forecast for {city}.",
    "Book a table for {number} people under the name {name}.",
    "{name} needs a table for {number} tonight. Please book it.",
    "Find flights from {city} to {other}.",
    "I am in {city} and want to fly to {other}. Which flights are there?",
)
STORIES = (
    "{name} is {age} years old and works as a {job} in {city}.",
    "After leaving {other}, {name} settled in {city}. The {job} turned {age} in May.",
    "Our new {job}, {name} ({age}), lives in {city} with {number} cats.",
)


def texts(forms, generator):
    found = {}
    while len(found) < COUNT:
        city, other = generator.sample(CITIES, 2)
        facts = {"name": generator.choice(NAMES), "job": generator.choice(JOBS), "city": city, "other": other}
        numbers = {"age": generator.randrange(20, 70), "number": generator.randrange(2, 10)}
        found[generator.choice(forms).format(**facts, **numbers)] = None
    return list(found)


def main(folder):
    generator, person = random.Random(0), schema(name=STRING, age=INTEGER, job=STRING, city=STRING)
    calling = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    extracting = {
        "system": "Extract the person's name, age, job and city as JSON.",
        "response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": person}},
    }
    for name, forms, fields in (("calls", REQUESTS, calling), ("extraction", STORIES, extracting)):
        rows = (json.dumps({"prompt": text, **fields}) for text in texts(forms, generator))
        (folder / f"{name}.jsonl").write_text("\n".join(rows) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
