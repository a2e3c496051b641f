"""Tokenizers of single bytes for any chat template, and small templates with the habits of real ones."""

import re

import tokenizers
import transformers

OPENING = "{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
_TOOLS = "{% if tools %}<|go|>tools\n{{ tools|tojson }}<|stop|>\n{% endif %}"
_CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments|tojson }}){% endfor %}"
_KNOWN_ROLES = "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"

TEMPLATES = {
    "turns": _TOOLS + _KNOWN_ROLES + "<|go|>{{ m.role }}\n{{ m.content }}" + _CALLS + "<|stop|>\n{% endfor %}"
    + OPENING,
    "text_only": "{% for m in messages %}<|go|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}" + OPENING,
    # The system's text joins a user's turn only if that turn ends the conversation.
    "late_system": "{% for m in messages %}{% if m.role == 'user' %}<|go|>"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} | {% endif %}{{ m.content }}=>"
    "{% elif m.role == 'assistant' %}{{ m.content }}<|stop|>{% endif %}{% endfor %}",
    # Reasoning is cut from every turn, and yet the generation prompt opens it.
    "cuts": "{% for m in messages %}<|go|>{{ m.role }}:{{ m.content.split('</think>')|last }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>assistant:<think>{% endif %}",
    # Only the last turn shows its reasoning, which has a field of its own.
    "thinks": _TOOLS + "{% for m in messages %}<|go|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}" + _CALLS + "<|stop|>\n{% endfor %}" + OPENING
    + "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}",
    # The next role's tag ends a turn, and arguments are text.
    "next_tag": "{{ tools|tojson if tools }}{% for m in messages %}"
    "{{ {'system': '<|system|>', 'user': '<|user|>', 'assistant': '<|assistant|>', 'tool': '<|tool|>'}[m.role] }}"
    "{{ m.content }}{% for c in m.tool_calls %}<|call|>{{ c.function.name + c.function.arguments }}<|called|>"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
    "no_tokens": "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}",
    "numbered": "{% for m in messages %}<|go|>{{ loop.index }}{{ m.role }}:{{ m.content }}<|stop|>{% endfor %}"
    "{% if add_generation_prompt %}<|go|>{{ messages|length + 1 }}assistant:{% endif %}",
}  # fmt: skip
_CONTROL_TOKEN = re.compile(r"<[|\uff5c][^<>]+[|\uff5c]>|<\w+_of_turn>|\[/?(?:INST|TOOL_\w+)\]|</?tool_call>")


def byte_tokenizer(template, eos="<|stop|>", merges=()):
    """Each control token that the template has is one token."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = [*alphabet, *("".join(pair) for pair in merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(sorted({"<s>", eos, *_CONTROL_TOKEN.findall(template)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template
    )


def save_chat_model(folder, template, eos="<|stop|>", has_weights=False):
    tokenizer = byte_tokenizer(template, eos)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=48,
        intermediate_size=80,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=1024,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.set_seed(0)
    (transformers.AutoModelForCausalLM.from_config(config) if has_weights else config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name="tide", **arguments):
    return {"type": "function", "id": "abc123xyz", "function": {"name": name, "arguments": arguments}}


def tool(name="tide", parameter="port"):
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}
