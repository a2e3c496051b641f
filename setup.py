"""Maps `configs/` into the package, so that recipes ship in the wheel. All else is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["megaflow", "megaflow.*"]), "megaflow.configs"],
    package_dir={"megaflow": "megaflow", "megaflow.configs": "configs"},
    package_data={
        "megaflow.tracking": ["*.html"],
        "megaflow.config.verl": ["*.yaml"],
        "megaflow.configs": ["**/*.yaml", "**/*.jsonl"],
    },
)
