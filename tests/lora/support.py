"""PEFT on transformers, as the oracle, and the engine's side of the same three updates."""

import json
import warnings
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from megaflow.engines.megatron.engine import Engine
from megaflow.weights.adapter_export import gathered_adapters, write_adapter
from megaflow.weights.link import Link
from tests.training.harness import ENTROPY_COEFF, OPTIM, TEMPERATURE, add_up_gradients, loss_for, own_rows


def load_base(folder):
    """The class that the folder's config names, which is the one that its adapters are for."""
    import transformers

    from tests.support import oracle

    if "vision_config" in json.loads(Path(folder, "config.json").read_text()):
        options = dict(dtype=torch.float32, experts_implementation="eager")
        return transformers.AutoModelForImageTextToText.from_pretrained(folder, **options)
    return oracle.load(folder)


def load_peft(folder, adapter, **options):
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(load_base(folder), adapter, **options)


@cache
def random_adapter(folder, only=("",), **options):
    """PEFT's adapter on all projections, or on those with one of `only` in their names. Its B is not zero."""
    import peft

    model = load_base(folder)
    stem = [(name, module) for name, module in model.named_modules() if ".layers." in name and "vision" not in name]
    linear = [name for name, module in stem if isinstance(module, torch.nn.Linear) and not name.endswith("_gate")]
    stacks = [
        f"{name}.{last}" for name, _ in stem if name.endswith(".experts") for last in ("gate_up_proj", "down_proj")
    ]
    modules, parameters = ([name for name in names if any(part in name for part in only)] for names in (linear, stacks))
    config = dict(r=3, lora_alpha=5, target_modules=modules, target_parameters=parameters or None) | options
    adapter = save_random(peft.get_peft_model(model, peft.LoraConfig(**config)), f"{folder}-{hash((only, *options))}")
    # PEFT shortens a long list to names such as `gate_proj`, which it then takes for the experts' when it loads them.
    saved = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(saved | dict(target_modules=modules)))
    return adapter


def save_random(model, target):
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.1, generator=generator)
    model.save_pretrained(target)
    return Path(target)


def stored(adapter):
    return load_file(Path(adapter, "adapter_model.safetensors"))


def log_probs_of(model, batch, temperature=TEMPERATURE):
    from tests.support import oracle

    rows = zip(batch["prompts"].tolist(), batch["responses"].tolist(), strict=True)
    return map(torch.cat, zip(*(oracle.score(model, *row, temperature) for row in rows), strict=True))


def train_peft(folder, adapter, batches):
    model = load_peft(folder, adapter, is_trainable=True)
    trained = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), OPTIM.lr, OPTIM.betas, OPTIM.eps, OPTIM.weight_decay)
    result = dict(losses=[], norms=[], model=model)
    for batch in batches:
        log_probs, entropy = log_probs_of(model, batch)
        mask = batch["response_mask"].values
        ratios = (log_probs - log_probs.detach()).exp()
        loss = (-batch["advantages"].values * ratios - ENTROPY_COEFF * entropy)[mask].mean()
        optimizer.zero_grad()
        loss.backward()
        result.setdefault("gradients", {name: p.grad.clone() for name, p in trained.items()})
        result["losses"].append(loss.item())
        result["norms"].append(float(torch.nn.utils.clip_grad_norm_(trained.values(), OPTIM.clip_grad)))
        optimizer.step()
    return result | dict(adapters={name: parameter.detach() for name, parameter in trained.items()})


def with_lora(folder, *overrides):
    """The actor's model under these keys."""
    from megaflow.config.load import load_config
    from megaflow.preflight.models import find_models
    from megaflow.roles.specs import ACTOR

    return find_models(load_config(None, [f"model.path={folder}", *overrides]), dict(actor=ACTOR), True)["actor"]


def export(engine, target, of=lambda parameter: parameter):
    own = {name: of(parameter).to(engine.dtype) for name, parameter in engine.adapters.tensors.items()}
    link = Link.of_world(engine.device)
    tensors = list(gathered_adapters(engine.model.spec, engine.layout, dist.get_rank(), own, link, engine.dtype))
    if dist.get_rank() == 0:
        target.mkdir(parents=True)
        write_adapter(target, engine.model, engine.dtype, tensors)


def merged_slices(engine):
    """What a sync would read, in the form of `held`."""
    pieces = []
    for box, view in engine.slices:
        if not box.weight.kind.is_buffer:
            flat = view.new_empty(box.size)
            engine.slices.read([box], flat)
            view = flat.view(box.shape)
        pieces.append((box.weight.name, box.weight.kind.axis, box.start, view.float().cpu().clone()))
    return pieces


def train_adapters(model, case, batches, folder):
    """It leaves the first `gradients`, the last `adapter` and a `checkpoint` in the folder."""
    engine = Engine(model, case.config, case.dtype, case.optim())
    if model.saved_adapters:
        engine.resume_optimizer()
    result = dict(losses=[], norms=[])
    for number, batch in enumerate(batches):
        shares = engine.backward(batch.select(own_rows(engine, batch)), loss_for(batch), case.limits, TEMPERATURE)
        result["losses"].append(shares["loss"] if dist.get_rank() in engine.layout.output_ranks() else 0)
        if number == 0:
            add_up_gradients(engine)
            export(engine, folder / "gradients", lambda parameter: parameter.main_grad)
        result["norms"].append(engine.optimizer.step(OPTIM.lr))
        engine.reside(weights=False, state=False)
        engine.reside(weights=True, state=True)
    export(engine, folder / "adapter")
    engine.begin_save(folder / "checkpoint")
    engine.writer.finish()
    rows = own_rows(engine, batches[0])
    outputs = engine.infer(batches[0].select(rows), case.limits, TEMPERATURE)
    with engine.adapters.turned_off():
        of_base = engine.infer(batches[0].select(rows), case.limits, TEMPERATURE)
    frozen = [p for chunk in engine.chunks for p in chunk.parameters() if not p.requires_grad]
    assert frozen and not any(hasattr(p, "main_grad") or hasattr(p, "main_param") or p.grad is not None for p in frozen)
    return result | dict(rows=rows, outputs=outputs, of_base=of_base, merged=merged_slices(engine))
