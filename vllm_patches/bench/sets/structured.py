"""Corpora that are not prose: JSON records, CSV tables, source files and tools' definitions."""

import itertools
import json
import random
from collections.abc import Sequence
from typing import TypeVar

from vllm_patches.bench.data import BenchError
from vllm_patches.bench.sets.entries import CODES, IN_ENGLISH, PEOPLE, Entry, offices

T = TypeVar("T")

_FIELDS = {
    "floor": range(1, 30),
    "desks": range(10, 200),
    "manager": PEOPLE,
    "opened": range(1970, 2024),
    "parking": ("street", "garage", "none", "courtyard"),
    "canteen": (True, False),
    "heating": ("gas", "electric", "district", "heat pump"),
    "cleaning_day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday"),
    "meeting_rooms": range(1, 12),
    "lease": ("rented", "owned", "shared"),
    "deputy": PEOPLE,
    "printers": range(1, 9),
    "lift": (True, False),
    "area_m2": range(90, 900),
    "department": ("sales", "support", "research", "finance", "design"),
    "bicycle_racks": range(40),
    "reception": ("staffed", "unstaffed", "mornings"),
    "windows_face": ("north", "south", "east", "west"),
}
_ROOMS = (
    *("kitchen", "garage", "library", "workshop", "archive", "gym", "lobby", "cellar", "studio", "canteen"),
    *("attic", "laboratory", "nursery", "pantry", "terrace", "warehouse", "laundry", "gallery"),
)
_SOURCE = '''"""Settings and helpers for the door of one office."""

import time

OFFICE = "{city}"
MANAGER = "{person}"
DOOR_CODE = {code}
'''
_FUNCTIONS = (
    "def is_valid(entered):\n    return entered.isdigit() and int(entered) == DOOR_CODE\n",
    "def unlock(door, entered):\n    if not is_valid(entered):\n        door.failures += 1\n"
    "        return False\n    door.failures = 0\n    door.open_until = time.time() + 5\n    return True\n",
    "def is_blocked(door):\n    return door.failures >= 3\n",
    'def describe(door):\n    state = "blocked" if is_blocked(door) else "ready"\n'
    '    return f"{OFFICE}: {state}, ask {MANAGER}"\n',
    "def lock(door):\n    door.open_until = 0\n    door.log.append(time.time())\n",
    "def recent(door, seconds):\n    now = time.time()\n"
    "    return [moment for moment in door.log if now - moment < seconds]\n",
)
# What a tool does, and how a user asks for that.
_ACTIONS = {
    "cancel": ("Cancel the {thing} with the given number.", "I no longer want {thing} {code}. Call it off."),
    "print": ("Print the {thing} with the given number.", "I need {thing} {code} on paper."),
    "email": ("Send the {thing} with the given number by email.", "Mail me {thing} {code}, please."),
    "approve": ("Approve the {thing} with the given number.", "I agree to {thing} {code}. Sign it off."),
}
_THINGS = ("invoice", "booking", "order", "contract", "ticket", "quote")
_PARAMETERS = {
    "number": ("integer", "The number of the {thing}."),
    "reason": ("string", "A short note for the record of the {thing}."),
    "notify": ("boolean", "Whether to tell the owner of the {thing}."),
    "language": ("string", "The language of any message that is sent."),
    "dry_run": ("boolean", "Check the request, and change nothing."),
    "account": ("string", "The account that the {thing} belongs to."),
}


def json_records(rng: random.Random, count: int, length: int) -> list[Entry]:
    fields = _first(list(_FIELDS.items()), length, before=20, each=7.5)
    place = rng.randint(0, len(fields))
    entries = []
    for one in offices(rng, count):
        pairs: list[tuple[str, object]] = [(name, rng.choice(values)) for name, values in fields]
        pairs.insert(place, ("door_code", int(one.code)))
        entries.append(one.entry(IN_ENGLISH, json.dumps({"office": one.city, **dict(pairs)}, indent=1)))
    return entries


def csv_tables(rng: random.Random, count: int, length: int) -> list[Entry]:
    """A table for each office. The question is about one of its rows."""
    rooms = _first(_ROOMS, length, before=12, each=15) or _ROOMS[:1]
    codes, entries = map(str, rng.sample(CODES, count * len(rooms))), []
    for one in offices(rng, count):
        code_of = {room: next(codes) for room in rng.sample(rooms, len(rooms))}
        rows = [f"{one.city},{room},{code},{rng.choice(PEOPLE)},yes" for room, code in code_of.items()]
        table, room = "\n".join(["office,room,door_code,keyholder,alarm", *rows]), rng.choice(rooms)
        what = f"door code of the {one.city} {room}"
        entries.append(
            Entry((table,), one.city, f"What is the {what}?", f"The {what} is {{}}", code_of[room])
        )
    return entries


def source_files(rng: random.Random, count: int, length: int) -> list[Entry]:
    """They differ in three lines."""
    functions = _first(_FUNCTIONS, length, before=40, each=27)
    return [
        one.entry(IN_ENGLISH, "\n\n".join([one.fill(_SOURCE), *functions])) for one in offices(rng, count)
    ]


def tools(rng: random.Random, count: int, length: int) -> list[Entry]:
    parameters = _first(list(_PARAMETERS.items()), length, before=45, each=24)
    things = rng.sample(_THINGS, -(-count // len(_ACTIONS)))
    entries = []
    for action, thing in rng.sample(list(itertools.product(_ACTIONS, things)), count):
        name, words = f"{action}_{thing}", {"thing": thing, "code": rng.choice(CODES)}
        description, request = (text.format(**words) for text in _ACTIONS[action])
        properties = {
            key: {"type": kind, "description": text.format(**words)} for key, (kind, text) in parameters
        }
        schema = {"type": "object", "properties": properties}
        function = {"name": name, "description": description, "parameters": schema}
        definition = json.dumps({"type": "function", "function": function})
        entries.append(Entry((definition,), name, request, '{"name": "{}"', name))
    return entries


def _first(parts: Sequence[T], length: int, before: int, each: float) -> Sequence[T]:
    """As many as fill `length` tokens, if the rest of the document takes `before`."""
    if length > (longest := int(before + each * len(parts))):
        raise BenchError(f"this set has text for documents of up to {longest} tokens, not {length}")
    return parts[: max(round((length - before) / each), 0)]
