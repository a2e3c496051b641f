"""What merging an adapter in bf16 does to log-probs: `.venv/bin/python benchmarks/lora_rounding.py RUN/adapter`.

The adapter is that of `megaflow train quickstart_lora`. It is scaled down to stand for earlier steps or lower rates.
All passes are in fp32, so that the merged weights' rounding is the only difference.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from megaflow.weights.merging import LowRank

DATA = Path(__file__).parents[1] / "configs/data/addition/styles_test.jsonl"


@torch.no_grad()
def main(adapter: Path) -> None:
    config = json.loads((adapter / "adapter_config.json").read_bytes())
    model = transformers.AutoModelForCausalLM.from_pretrained(config["base_model_name_or_path"], dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    rows = map(json.loads, DATA.read_text().splitlines()[:16])
    chats = [[*row["prompt"], {"role": "assistant", "content": row["rejected"]}] for row in rows]
    inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    factors = load_file(adapter / "adapter_model.safetensors")
    names = [key.removeprefix("base_model.model.").removesuffix(".lora_A.weight") for key in factors if "_A" in key]
    bases = {name: model.get_submodule(name).weight.bfloat16() for name in names}

    def log_probs(share: float, rounding: str) -> torch.Tensor:
        for name, base in bases.items():
            down, up = (factors[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
            merged = base.clone() if rounding == "dithered" else base.float()
            LowRank(down, up, torch.arange(len(up)), share * config["lora_alpha"] / config["r"]).add_to(merged, 0, 0)
            model.get_submodule(name).weight.copy_(merged.bfloat16() if rounding == "nearest" else merged)
        everything = model(**inputs).logits[:, :-1].log_softmax(-1)
        return everything.gather(2, inputs["input_ids"][:, 1:, None])[inputs["attention_mask"][:, 1:].bool()]

    print("| Share of the adapter | Its whole effect | Gap, to the nearest | Gap, dithered |\n|---|---|---|---|")
    of_base = log_probs(0, "none")
    for share in 1, 0.1, 0.01:
        exact = log_probs(share, "none")
        others = of_base, log_probs(share, "nearest"), log_probs(share, "dithered")
        print(f"| {share} | {' | '.join(f'{(other - exact).abs().mean():.4f}' for other in others)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
