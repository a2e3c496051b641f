"""Which of the users' files a run knows itself by."""

from megaflow.config.load import load_config
from megaflow.preflight.identity import named_files


def test_an_agent_that_is_named_as_a_module_counts_with_its_imports_and_a_log_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "pk/agent.py": "import helper",
        "helper.py": "",
        "rewards/r.py": "import utils.grade",
        "utils/grade.py": "",
    }
    for name, text in (files | {"calls.log": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    reward = "reward.custom_reward_function={path:rewards/r.py,reward_kwargs:{log:calls.log}}"
    found = named_files(load_config(None, ["rollout.agent.function=pk.agent:run", reward]))
    assert {str(file.path) for file in found} == set(files)
