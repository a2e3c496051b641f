"""Make an unpacked `.venv` work where it now lies. `launch/environment.sh` runs this with the machine's own Python.

So it imports only the standard library.
"""

import hashlib
import importlib.metadata
import json
import shlex
import subprocess
import sys
import venv
from pathlib import Path

MANIFEST = "packed.json"
_CUDNN = "nvidia-cudnn-cu13"


def lock_digest(root: Path) -> str:
    return hashlib.sha256((root / "requirements.lock").read_bytes()).hexdigest()


def _link_from_box(wanted: dict[str, str | None], site: Path) -> None:
    """Link in this interpreter's packages file by file, since NVIDIA's share their folders with those that we have."""
    packages = []
    faults = []
    for name, version in wanted.items():
        package = next(iter(importlib.metadata.distributions(name=name)), None)
        if package is None or not package.files:
            faults.append(f"{name} (missing)")
        elif version not in (None, package.version):
            faults.append(f"{name} ({package.version} in place of {version})")
        else:
            packages.append(package)
    if faults:
        sys.exit(
            f"The pack takes these from {sys.executable}: {', '.join(faults)}. "
            "Give the Python that has them in MEGAFLOW_PYTHON, and run `bash -e launch/environment.sh`."
        )
    for package in packages:
        for file in package.files or ():
            link = site / file
            is_ours = link.exists() and not link.is_symlink()
            if file.parts[0] == ".." or file.suffix == ".pyc" or is_ours:
                continue
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(str(package.locate_file(file)))


def _make_interpreter(environment: Path) -> None:
    """Link to this interpreter, and write the `activate` scripts for the new place."""
    for path in [
        *environment.glob("bin/python"),
        *environment.glob("bin/python3*"),
        *environment.glob("bin/activate*"),
    ]:
        path.unlink()
    venv.EnvBuilder(symlinks=True).create(environment)


def _change_root(files: list[Path], old: str, new: str) -> None:
    """Correct the interpreter's path in scripts, and the project's in its editable install."""
    for path in files:
        if path.is_symlink() or not path.is_file():
            continue
        contents = path.read_bytes()
        if not contents.startswith(b"\x7fELF"):
            path.write_bytes(contents.replace(f"{old}/".encode(), f"{new}/".encode()))


def _write_variables(environment: Path, has_other_cudnn: bool) -> None:
    defaults = {"HF_HUB_CACHE": str(environment / "hub"), "HF_HUB_OFFLINE": "1"}
    if has_other_cudnn:  # PyTorch refuses one that is older than its own, and only its attention would use it
        defaults |= {"PYTORCH_SKIP_CUDNN_COMPATIBILITY_CHECK": "1", "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"}
    lines = "".join(f"export {name}=${{{name}:-{shlex.quote(value)}}}\n" for name, value in defaults.items())
    (environment / "variables.sh").write_text(lines)
    with (environment / "bin/activate").open("a") as activate:
        activate.write(f"\n{lines}")


def main(root: Path) -> None:
    environment = root / ".venv"
    site = environment / "lib/python3.12/site-packages"
    manifest = json.loads((environment / MANIFEST).read_text())
    if manifest["lock"] != lock_digest(root):
        sys.exit(f"requirements.lock has changed since {environment} was packed. Pack again, or delete that folder.")
    if any(character.isspace() for character in str(root)):  # a script's first line could not name its interpreter
        sys.exit(f"Move {root} to a path without spaces.")
    if Path(sys.prefix).resolve() == environment:  # it would take its own links for the machine's packages
        sys.exit(f"Deactivate {environment}, and run this again.")
    from_box = manifest["from_box"]
    _link_from_box(from_box, site)
    _change_root([*environment.glob("bin/*"), *site.glob("__editable__*")], manifest["root"], str(root))
    (environment / MANIFEST).write_text(json.dumps(manifest | {"root": str(root)}, indent=2))
    _make_interpreter(environment)
    _write_variables(environment, has_other_cudnn=_CUDNN in from_box and from_box[_CUDNN] is None)
    if manifest["compiles"] or from_box:
        # Without bytecode, imports take minutes. Some packages hold files that are not meant to compile.
        command = [sys.executable, "-W", "ignore", "-m", "compileall", "-qq", "-j", "0", str(site)]
        subprocess.run(command, stderr=subprocess.DEVNULL, check=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
