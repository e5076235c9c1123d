"""Checks that wandb's own settings choose its mode. No test here starts a wandb run."""

import os

import pytest
import runs
import wandb

from specalign.training.tracking import _choose_mode


@pytest.fixture(autouse=True)
def _empty_settings(tmp_path, monkeypatch):
    own = {"NETRC": f"{tmp_path}/netrc", "WANDB_CONFIG_DIR": f"{tmp_path}/config", "WANDB_DIR": str(tmp_path)}
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name, value in (own | {"WANDB_ERROR_REPORTING": "false"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def log_in(tmp_path, url):
    from wandb.sdk.lib.wbauth import write_netrc_auth

    write_netrc_auth(host=url, api_key="a" * 40)
    assert (tmp_path / "netrc").exists()


def test_a_stored_login_goes_online_until_wandb_offline(tmp_path):
    assert _choose_mode(tmp_path) == "offline"
    log_in(tmp_path, wandb.Settings().base_url)
    assert _choose_mode(tmp_path) == "online"
    runs.execute(runs.BIN / "wandb", "offline")
    assert _choose_mode(tmp_path) == "offline"


def test_a_login_counts_only_for_the_server_in_the_settings(tmp_path):
    log_in(tmp_path, "http://localhost:8080")
    assert _choose_mode(tmp_path) == "offline"
    (tmp_path / "config").mkdir(exist_ok=True)
    (tmp_path / "config" / "settings").write_text("[default]\nbase_url = http://localhost:8080\n")
    assert _choose_mode(tmp_path) == "online"
