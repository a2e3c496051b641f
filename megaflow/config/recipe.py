"""Find a recipe, and compose it with its defaults list."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megaflow.config.schema import VERL_PPO_FLOW, VERL_SFT_FLOW
from megaflow.errors import UserError

RECIPES = Path(str(resources.files("megaflow.configs")))
# verl's files of defaults. The schema stands in for them, and all that is left to say is the flow.
VERL_BASES = {
    "ppo_trainer": VERL_PPO_FLOW,
    "ppo_megatron_trainer": VERL_PPO_FLOW,
    "sft_trainer": VERL_SFT_FLOW,
    "sft_trainer_engine": VERL_SFT_FLOW,
}
_MAX_RECIPE_BYTES = 1 << 20
_USING_HYDRA = threading.Lock()


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def find_recipe(recipe: str) -> Path:
    for path in Path(recipe).expanduser(), RECIPES / recipe, RECIPES / f"{recipe}.yaml":
        if path.is_file():
            if path.stat().st_size > _MAX_RECIPE_BYTES:
                raise UserError(f"{path} is over 1 MB, too large for a recipe")
            return path.absolute()
    raise UserError(f"{recipe} is neither a file nor a shipped recipe ({', '.join(recipe_names())})")


def chooses_from_group(text: str, recipe: Path | None) -> bool:
    """Say whether an override such as `data=addition` names an option of a Hydra config group."""
    group, _, option = text.lstrip("+").partition("=")
    folders = [RECIPES, recipe.parent] if recipe else []
    return option.replace("-", "_").isidentifier() and any((f / group / f"{option}.yaml").is_file() for f in folders)


def recipe_text(path: Path) -> str:
    """Return the text of a recipe that has been composed, after that of the user's files that it includes."""
    content = OmegaConf.to_container(OmegaConf.load(path))
    texts = []
    for entry in content.get("defaults", ()) if isinstance(content, dict) else ():
        names = [f"{group}/{option}" for group, option in entry.items()] if isinstance(entry, dict) else [entry]
        files = [path.parent / f"{name.removesuffix('.yaml')}.yaml" for name in names if name not in VERL_BASES]
        texts += [recipe_text(file) for file in files if file.is_file()]
    return "\n".join([*texts, path.read_text(encoding="utf-8")])


@contextmanager
def _own_hydra(folder: Path) -> Iterator[None]:
    """Start Hydra in a folder, and afterwards restore its global state, which the calling program may be using."""
    with _USING_HYDRA:
        callers = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with initialize_config_dir(str(folder), version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = callers


def compose_recipe(path: Path, choices: list[str]) -> Any:
    try:
        content = OmegaConf.load(path)
        if not isinstance(content, DictConfig):
            raise UserError(f"{path} should hold keys and values, not a list")
        content.pop("hydra", None)  # verl's recipes point it at verl's own files
        defaults = content.get("defaults", [])
        if not isinstance(defaults, ListConfig | list):
            raise UserError(f"{path}: `defaults` should be a list, as in `defaults: [quickstart]`")
        for base in [entry for entry in defaults if isinstance(entry, str) and entry in VERL_BASES]:
            content.defaults.remove(base)
            content.setdefault("flow", VERL_BASES[base])
        if "defaults" in content and "_self_" not in content.defaults:
            content.defaults.append("_self_")
        # Hydra finds files by the suffix .yaml alone, so the recipe goes in through its store.
        with _own_hydra(path.parent):
            ConfigStore.instance().store("_recipe_", content)
            composed = compose("_recipe_", ["hydra.searchpath=[pkg://megaflow.configs]", *choices])
        return OmegaConf.to_container(composed)
    except RecursionError:
        raise UserError(f"{path} includes itself, through a defaults list or a YAML alias") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"cannot read the recipe {path}: {error}") from None
