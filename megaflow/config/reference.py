"""Write `docs/keys.md` from the schema: `python -m megaflow.config.reference > docs/keys.md`."""

import json
from collections import defaultdict

from megaflow.config.keys import KEYS, SOURCES, Key

_HEADER = """\
# Keys

Generated from the schema by `python -m megaflow.config.reference > docs/keys.md`.
[Configuration](configuration.md) says how to set them, and the [glossary](glossary.md) explains the words.
Where a default is another key, this one follows it.
"""


def reference() -> str:
    """Return a table for each section. Sections that repeat another are only named."""
    tables: dict[str, list[str]] = defaultdict(list)
    followers: dict[str, list[str]] = defaultdict(list)
    for name, key in KEYS.items():
        section = name.partition(".")[0]
        parent = name.partition(".megatron.")[0]
        defaults = "They follow the actor's values" if name in SOURCES else "They have the same defaults"
        if section == "cost":
            followers["reward"].append("`cost.*` has the keys of `reward.*`, for a flow that scores by both.")
        elif ".megatron." in name and section != "actor":
            followers[section].append(f"`{parent}.megatron` has those keys of `actor.megatron` that apply. {defaults}.")
        elif ".profiler." in name and section != "actor":
            followers[section].append(f"`{section}.profiler` has the keys of `actor.profiler`. {defaults}.")
        else:
            tables[section].append(f"| `{name}` | {_default(name, key)} | {_meaning(key)} |")
    parts = [_HEADER]
    for section, rows in tables.items():
        parts.append("\n".join([f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]))
        parts += [f"{line}\n" for line in dict.fromkeys(followers[section])]
    return "\n".join(parts)


def _default(name: str, key: Key) -> str:
    if name in SOURCES:
        return f"`{SOURCES[name]}`"
    if key.default is None or key.default == {}:
        return str(key.rules.get("unset", "none"))
    return f"`{key.default if isinstance(key.default, str) else json.dumps(key.default)}`"


def _meaning(key: Key) -> str:
    choices = ", ".join(f"`{choice}`" for choice in key.rules.get("among", ()))
    return f"{key.rules['doc']}." + (f" Choices: {choices}." if choices else "")


if __name__ == "__main__":
    print(reference(), end="")
