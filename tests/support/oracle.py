"""What the engines must equal: plain transformers and AdamW, one unpacked sequence at a time. Nothing of megaflow."""

import torch
import transformers


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def score(model, prompt, response, temperature=1.0):
    """The log-prob and the entropy at each response token."""
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(response)), distribution.entropy()


class Critic(torch.nn.Module):
    def __init__(self, folder):
        super().__init__()
        self.model = load(folder).model
        self.score = torch.nn.Linear(self.model.config.hidden_size, 1, bias=False)
        torch.nn.init.zeros_(self.score.weight)

    def forward(self, prompt, response):
        hidden = self.model(torch.tensor([prompt + response])).last_hidden_state
        return self.score(hidden)[0, len(prompt) - 1 : -1, 0]


def adamw(model, lr, weight_decay, **options):
    """Like Megatron, it spares norms and biases the decay."""
    groups = [
        dict(params=[p for p in model.parameters() if p.ndim > 1], weight_decay=weight_decay),
        dict(params=[p for p in model.parameters() if p.ndim == 1], weight_decay=0.0),
    ]
    return torch.optim.AdamW(groups, lr=lr, **options)


def as_saved(model, of=lambda parameter: parameter):
    """Copies of the tensors under the names that they have in files, where experts are not fused."""
    is_mixtral = model.model.config.model_type == "mixtral"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")
    tensors = {}
    for name, parameter in model.named_parameters():
        name, tensor = (
            name.replace(".mlp.", ".block_sparse_moe.") if is_mixtral else name,
            of(parameter).detach().clone(),
        )
        block, _, last = name.rpartition(".")
        if last == "gate_up_proj":
            for expert, fused in enumerate(tensor):
                tensors[f"{block}.{expert}.{gate}.weight"], tensors[f"{block}.{expert}.{up}.weight"] = fused.chunk(2)
        elif last == "down_proj":
            tensors |= {f"{block}.{expert}.{down}.weight": matrix for expert, matrix in enumerate(tensor)}
        else:
            tensors[name] = tensor
    return tensors
