"""Load a model's tokenizer, the tokens that end its responses, and its renderer with the chat template in use."""

import inspect
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaflow.config.schema import Config
from megaflow.errors import UserError
from megaflow.models.chat.renderer import Renderer
from megaflow.models.chat.template import chosen_template
from megaflow.models.hub import Model

_DESCRIPTION = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_VOCABULARIES = (_DESCRIPTION, "*.model", "*.model.v*", "*.tiktoken", "vocab.*", "tekken.json")
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_PLAIN_TEXT = "Yes it is in 12 of Them"
_VARIED_TEXT = (
    " It's  1234567.89,\n\n\tdef camelCase_x(): caf\u00e9 cafe\u0301 \u4f60\u597d \U0001f600 Yes it is in ab "
)
_SPACE_MARKS = (" ", "\u0120", "\u2581", "<0x20>")  # itself, and as byte-level BPE and SentencePiece spell it
_BYTES = 256


def load_tokenizer(model: Model, key: str, trust_remote_code: bool) -> Any:
    """Load the tokenizer that a model's files describe, and check that it gives plain text back."""
    folder = model.folder
    if not any(folder.glob("tokenizer*")):
        raise UserError(f"{key}: {folder} has no tokenizer files")
    names_code = False
    try:
        names_code = has_code(folder)
        if names_code and trust_remote_code:
            model.fetch_code()
            tokenizer = _by_named_class(folder, trust_remote_code=True)
        elif (folder / _DESCRIPTION).exists():
            tokenizer = _as_described(folder)
        elif any(any(folder.glob(pattern)) for pattern in _VOCABULARIES):
            tokenizer = _by_named_class(folder, trust_remote_code=False)
        else:  # transformers would make up an empty one
            raise UserError(f"it has no vocabulary file, such as {_DESCRIPTION} or tokenizer.model")
        _check_plain_text(tokenizer)
    except Exception as error:  # the tokenizers library raises no narrower class
        reason = " ".join(str(error).split())
        if names_code and not trust_remote_code:
            reason += f"; its {_CONFIG} names code of its own, which runs only with model.trust_remote_code=true"
        raise UserError(f"{key}: cannot load the tokenizer in {folder}: {reason}") from None
    return tokenizer


def stop_tokens(model: Model, tokenizer: Any) -> tuple[int, ...]:
    """Return every id that the tokenizer or either config calls the end, and those that end a turn."""
    files = [path for name in ("config.json", "generation_config.json") if (path := model.folder / name).exists()]
    declared = [tokenizer.eos_token_id, *(json.loads(path.read_bytes()).get("eos_token_id") for path in files)]
    declared += model.turn_ends
    return tuple(
        sorted({token for ids in declared if ids is not None for token in (ids if isinstance(ids, list) else [ids])})
    )


def correct_tokenizer_class(folder: Path) -> None:
    """Make a folder that megaflow wrote name the tokenizer that it used, if the class named there gives another."""
    try:
        if not (folder / _DESCRIPTION).exists() or has_code(folder) or _named_class(folder) is None:
            return
        described = _as_described(folder)
    except Exception:  # `convert` copies a tokenizer that nothing has loaded, and a damaged one stays as it is
        return
    if _named_class_agrees(folder, described):
        return
    config = _read_json(folder / _CONFIG)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"  # transformers 4 and 5 both read tokenizer.json for it
    for name in _SPECIAL_TOKENS:
        if getattr(described, name) is not None:
            config.setdefault(name, getattr(described, name))
    (folder / _CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _by_named_class(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)


def _as_described(folder: Path) -> Any:
    """Load tokenizer.json whole. A model's own class would keep its vocabulary, and replace how text is split."""
    from transformers import TokenizersBackend

    tokenizer = TokenizersBackend.from_pretrained(folder)
    named = _named_class(folder)
    defaults = inspect.signature(named.__init__).parameters if named else {}
    for name in _SPECIAL_TOKENS:
        if name in defaults and name not in tokenizer.init_kwargs:  # older configs leave these to the class
            token = defaults[name].default
            if isinstance(token, str) and tokenizer.backend_tokenizer.token_to_id(token) is not None:
                tokenizer.add_special_tokens({name: token})
    return tokenizer


def _named_class(folder: Path) -> Any:
    """Return the class that the configs or the model's type name, or None if it is the generic one or unknown."""
    from transformers import TokenizersBackend
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    config = _read_json(folder / "config.json")
    name = _read_json(folder / _CONFIG).get("tokenizer_class") or config.get("tokenizer_class")
    name = name or TOKENIZER_MAPPING_NAMES.get(config.get("model_type"))
    named = tokenizer_class_from_name(name.removesuffix("Fast")) if name and name != "PreTrainedTokenizerFast" else None
    return None if named is TokenizersBackend else named


def _named_class_agrees(folder: Path, described: Any) -> bool:
    text = _VARIED_TEXT + (described.eos_token or "") + _PLAIN_TEXT
    tokens = described.encode(text)
    try:
        named = _by_named_class(folder, trust_remote_code=False)
        has_same_end = named.eos_token == described.eos_token
        return has_same_end and named.encode(text) == tokens and named.decode(tokens) == described.decode(tokens)
    except Exception:  # the class cannot even be built from this vocabulary
        return False


def _check_plain_text(tokenizer: Any) -> None:
    text = _PLAIN_TEXT
    if len(tokenizer) < _BYTES:  # a toy's alphabet is what its task needs
        pieces = tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)
        has_space = any(mark in piece for piece in pieces for mark in _SPACE_MARKS)
        known = "".join(letter for letter in text if letter in pieces or (letter == " " and has_space))
        text = " ".join(known.split()) or text
    returned = tokenizer.decode(tokenizer.encode(text, add_special_tokens=False))
    if returned.strip() != text:
        raise UserError(f"it does not give plain text back: {text!r} becomes {returned!r:.80}")


def has_code(folder: Path) -> bool:
    """Say whether the tokenizer's config names code in the model's folder."""
    classes = _read_json(folder / _CONFIG).get("auto_map")
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def load_renderer(config: Config, model: Model, tokenizer: Any) -> Renderer:
    """Return the actor's renderer. A template that the config or the adapter brings becomes the tokenizer's own."""
    arguments = config.data.apply_chat_template_kwargs
    if template := chosen_template(config.model.custom_chat_template, arguments) or _adapters_template(model):
        tokenizer.chat_template = template  # a reward manager gets this tokenizer too
    return Renderer(tokenizer, arguments, stop_tokens(model, tokenizer))


def for_chat(model: Model, config: Config, renderer: Renderer, is_templated: bool) -> Model:
    """Return the model with the template in use and, if the data goes through a template, with its ends of turn."""
    tokenizer = renderer.encoder.tokenizer
    is_chosen = config.model.custom_chat_template or config.data.apply_chat_template_kwargs.get("chat_template")
    if is_chosen or _adapters_template(model):
        model = replace(model, chat_template=tokenizer.chat_template)
    if is_templated and model.spec.head == "language":
        declared = stop_tokens(model, tokenizer)
        ends = [token for token in renderer.endings.ids if token < model.spec.vocab]
        model = replace(model, turn_ends=tuple(sorted({*ends, *declared})))
    return model


def _adapters_template(model: Model) -> str | None:
    """Return the template that the starting adapter was tuned on, if it was saved with another than its base's."""
    folder = model.spec.lora.folder if model.spec.lora else None
    template = _saved_template(folder) if folder else None
    return template if template and template != _saved_template(model.folder) else None


def _saved_template(folder: Path) -> str | None:
    """Return a folder's default template, from the first of the places where transformers has kept one."""
    for name in "chat_template.jinja", "chat_template.json", "tokenizer_config.json":
        path = folder / name
        try:
            text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
            template = json.loads(text).get("chat_template") if text and path.suffix == ".json" else text
            if isinstance(template, list):
                template = {each["name"]: each["template"] for each in template}.get("default")
        except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
            raise UserError(f"cannot read the chat template in {path}: {error}") from None
        if template:
            return str(template)
    return None
