"""A student is not punished for stopping on another token than its teacher."""

import json

import pytest
import torch
import transformers

from tests.support.chat import byte_tokenizer
from tests.support.runs import tiny_overrides, train

TEMPLATE = "{% for m in messages %}<|go|>{{ m.content }}<|stop|>{% endfor %}{{ '<|go|>' if add_generation_prompt }}"
LOSS = "distillation.distillation_loss"


def model_that_stops_at_once(folder, end, eos):
    tokenizer = byte_tokenizer(TEMPLATE)
    tokenizer.add_special_tokens({"eos_token": "<|eof|>"})
    tokenizer.eos_token = eos
    ends = tokenizer.convert_tokens_to_ids(list({end, eos}))
    sizes = dict(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(eos_token_id=ends, **sizes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_(float("norm" in name))
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[tokenizer.convert_tokens_to_ids(end), 0] = 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def models(folder, teachers_eos):
    student = model_that_stops_at_once(folder / "student", "<|eof|>", "<|eof|>")
    teacher = model_that_stops_at_once(folder / "teacher", "<|stop|>", teachers_eos)
    return student, ["distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={teacher}"]


def test_the_sampled_end_is_mapped(shells, tmp_path):
    student, keys = models(tmp_path, "<|stop|>")
    keys += [f"{LOSS}={{loss_mode:k1,use_policy_gradient:true}}", "trainer.total_training_steps=1"]
    [row] = train(shells, student, tmp_path, *keys)
    assert row["response_length/mean"] == 1 and abs(row["distillation/loss"]) < 1e-3


@pytest.mark.parametrize("teachers_eos", ["<|stop|>", "<|eof|>"])
def test_a_loss_over_distributions_is_refused(plan, tmp_path, teachers_eos):
    """A chat model may keep its base's EOS in the tokenizer, and name its own end only in its config."""
    student, keys = models(tmp_path, teachers_eos)
    status, facts = plan(*tiny_overrides(student, tmp_path), *keys, f"{LOSS}.loss_mode=forward_kl_topk")
    assert status == 2 and "on <|eof|>, and the teacher 'teacher_model' on <|stop|>" in json.dumps(facts["faults"])
