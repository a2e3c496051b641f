"""Starting a Ray node of our own."""

import pytest

from megaflow.cluster import node
from megaflow.errors import RunError


@pytest.mark.timeout(120)
def test_a_start_that_passes_rays_own_time_limit_is_tried_again(monkeypatch, capsys):
    monkeypatch.setattr(node, "_START_TRIES", 2)
    hurried = node.member_environment("a token") | {"RAY_gcs_server_port_wait_time_s": "0"}
    with pytest.raises(RunError, match=r"^Ray failed to start on 127.0.0.1:(.|\n)*gcs_server_port"):
        with node.ray_node("127.0.0.1", hurried):
            pass
    assert capsys.readouterr().err.count("trying again") == 1
