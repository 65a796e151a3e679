"""Seeded properties of the removal of a task's reference from W3C baggage."""

import json
import random
from urllib.parse import quote

from outgate_sidecar.http import task_binding

OTHER_MEMBERS = ["a=b", "userId=alice;ttl=1", "outgate.tasks=x", "k=outgate.task=y", "v=%2Coutgate.task%3Dz"]


def generate_baggage(generator):
    """Return a baggage string, its references and its other members."""
    members, references, other_members = [], [], []
    for _ in range(generator.randint(1, 6)):
        space = generator.choice(["", " ", "\t"])
        if generator.random() < 0.5:
            references.append("".join(generator.choices("h-0a~.,;= %é", k=generator.randint(1, 12))))
            members.append(f"{space}outgate.task{space}={space}{quote(references[-1])}{generator.choice(['', ';p=1'])}")
        else:
            other_members.append(generator.choice(OTHER_MEMBERS))
            members.append(f"{space}{other_members[-1]}{space}")
    return ",".join(members), references, ",".join(other_members)


def test_references_are_found_and_removed_and_other_members_are_kept_in_order():
    for seed in range(500):
        baggage, references, remainder = generate_baggage(random.Random(seed))
        assert task_binding.split_baggage(baggage) == (references, remainder)


def test_only_the_baggage_of_a_message_changes_under_any_escaping_of_its_key():
    for seed in range(500):
        baggage, _, remainder = generate_baggage(generator := random.Random(seed))
        key = "".join(
            generator.choice([letter, f"\\u{ord(letter):04x}", f"\\u{ord(letter):04X}"]) for letter in "baggage"
        )
        template = '{"jsonrpc": "2.0", "params": {"arguments": {"n": 1.50, "baggage": "2 bags"}, "_meta": {"%s" :%s}}}'
        body = (template % (key, json.dumps(baggage))).encode()
        assert task_binding._remove_meta_references(body, {baggage}).decode() == template % (key, json.dumps(remainder))
