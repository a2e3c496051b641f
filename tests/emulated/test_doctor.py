"""`megaflow doctor --run` where the devices are GPUs."""

import pytest

from tests.emulated.launcher import on_null_gpu

CHECKS = "training", "sync", "gap"


def doctor(folder, status=0, **variables):
    """Returns each subject's state, and the whole output."""
    script = 'megaflow doctor --run "$0"; echo "status   $?"'
    output = on_null_gpu("bash", "-c", script, folder, SGLANG_CACHE_DIR=str(folder / "kernels"), **variables)
    assert output.endswith(f"status   {status}\n"), output
    return {line[9:29].strip(): line[:9].strip() for line in output.splitlines()}, output


@pytest.mark.slow
def test_all_holds(tmp_path):
    states, output = doctor(tmp_path)
    for pools in "shared", "separate":
        assert [states[f"{pools}: {check}"] for check in CHECKS] == ["ok"] * 3, output
    assert [states[subject] for subject in ("versions", "CUDA kernel", "save and resume")] == ["ok"] * 3, output
    assert not list(tmp_path.glob("megaflow-doctor-*"))


@pytest.mark.slow
def test_one_gpu_resumes_on_a_shared_pool(tmp_path):
    states, output = doctor(tmp_path, CUDA_VISIBLE_DEVICES="4")
    assert [states[f"shared: {check}"] for check in CHECKS] == ["ok"] * 3, output
    assert states["save and resume"] == "ok"
    assert "not tried, since separate pools need 2 GPUs" in output


@pytest.mark.slow
def test_a_host_without_a_compiler_fails_in_one_line(tmp_path):
    on_null_gpu("true")  # the emulator itself is built with the compiler
    states, output = doctor(tmp_path, 1, CUDA_VISIBLE_DEVICES="0", CC="no-such-compiler")
    (line,) = [line for line in output.splitlines() if line.startswith("problem  shared: training")]
    assert "worker 0 on 127.0.0.1 failed" in line
    assert "Triton needs a C compiler, and no-such-compiler fails" in line
    assert (states["C compiler"], states["save and resume"]) == ("problem", "note")
