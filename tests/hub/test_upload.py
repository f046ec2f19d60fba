"""Access to a repository, and one commit to it, against a stand-in for the hub that fails and limits the rate."""

import re
from dataclasses import replace

import pytest
from huggingface_hub import constants

import hub_standin
from hub_standin import SIGNATURE, TOKEN
from treadle import InputError, TreadleError
from treadle.hub import upload
from treadle.hub.upload import HubUnavailable, check_access
from treadle.runtime.hub_client import Commit

FILES = {"README.md": b"Hello", "a.safetensors": b"a" * 100, "b.safetensors": bytes(range(256)) * 400}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with hub_standin.serving(monkeypatch, tmp_path / "hub") as hub:
        yield hub


def push(name="ada/loom", private=True):
    """Upload `FILES`. Return the outcome, and what was said on the way."""
    said = []
    return upload.upload(name, private, lambda branch: Commit("Add", FILES), said.append, progress=False), said


def fine_grained(**permissions):
    scoped = [{"entity": {"type": "org", "name": name}, "permissions": [given]} for name, given in permissions.items()]
    return {"auth": {"accessToken": {"role": "fineGrained", "fineGrained": {"scoped": scoped}}}}


def test_a_check_creates_nothing_and_an_upload_is_one_private_commit(hub):
    check_access("loom", private=True)
    assert hub.repositories == {}
    uploaded, said = push("loom")
    assert (uploaded.url, uploaded.notes, said) == (f"{hub.url}/ada/loom", [], [])
    repository = hub.repositories["ada/loom"]
    assert (repository.private, repository.titles, repository.files) == (True, ["Add"], FILES)
    assert len(hub.times_of("put")) == 4  # one whole file, and one in three parts


@pytest.mark.parametrize(
    ("name", "account", "message"),
    [
        ("ada/loom", {"auth": {"accessToken": {"role": "read"}}}, "may only read"),
        ("mill/loom", {"orgs": [{"name": "mill", "roleInOrg": "read"}]}, "may create one only under ada"),
        ("ada/loom", fine_grained(mill="repo.write", ada="repo.content.read"), "only under mill"),
        ("mill/theirs", {}, "403 Forbidden: You don't have the rights"),
        ("ada/open", {}, "it is public"),
    ],
    ids=["read-token", "organisation", "fine-grained", "not-writable", "public"],
)
def test_a_repository_that_cannot_be_pushed_to_is_refused(name, account, message, hub):
    hub.account |= account
    hub.add("mill/theirs")
    hub.add("ada/open", private=False)
    with pytest.raises(InputError, match=f"cannot push to {name}: .*{message}"):
        check_access(name, private=True)
    assert len(hub.repositories) == 2


@pytest.mark.parametrize(
    "account",
    [{"orgs": [{"name": "Mill", "roleInOrg": "write"}]}, fine_grained(mill="repo.write")],
    ids=["member", "fine-grained"],
)
def test_an_organisation_that_the_token_may_write_to_is_accepted(account, hub):
    hub.account |= account
    check_access("mill/loom", private=True)
    assert [route for route, _ in hub.requests if route] == ["whoami", "info"]


def test_a_server_without_the_check_of_write_access_is_accepted(hub):
    hub.add("ada/loom")
    hub.fail("writable", 404)
    check_access("ada/loom", private=True)
    assert len(hub.times_of("writable")) == 1


def test_what_needs_no_request_is_refused_without_one(hub, monkeypatch):
    for name in ("a/b/c", "ada/lo--om", "ada/loom.git", "ada/lo om", "", "ada/loom@", f"ada/{'x' * 97}", TOKEN):
        with pytest.raises(InputError, match="--push: should be") as refusal:
            check_access(name, private=True)
        assert TOKEN not in str(refusal.value)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match=r"there is no token.*hf auth login"):
        check_access("ada/loom", private=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        check_access("ada/loom", private=True)
    assert hub.requests == []


@pytest.mark.parametrize("token", ["hf_expired", "hf_with\x0ba_control_character"], ids=["expired", "garbled"])
def test_a_bad_token_is_refused_and_not_shown(token, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(InputError, match="hf auth login") as refusal:
        check_access("ada/loom", private=True)
    assert token[:7] not in str(refusal.value)


def test_an_upload_never_changes_who_can_see_a_repository(hub):
    hub.add("ada/open", private=False)
    with pytest.raises(InputError, match="it is public"):
        push("ada/open")
    assert hub.objects == {}

    hub.add("ada/closed")
    uploaded, _ = push("ada/closed@trials/one", private=False)
    assert uploaded.url == f"{hub.url}/ada/closed/tree/trials/one"
    assert "was private already" in uploaded.notes[0]
    closed = hub.repositories["ada/closed"]
    assert (closed.private, closed.files, closed.at("trials/one").files) == (True, {}, FILES)


def test_passing_faults_are_retried_and_large_files_are_sent_once(hub, monkeypatch):
    monkeypatch.setattr(upload, "UPLOADING", replace(upload.UPLOADING, attempts=8, first_wait=0.001, timeout=0.4))
    hub.fail("create", 502, times=1)
    hub.fail("info", "drop", times=1)
    hub.fail("validate", "stall", times=1)
    hub.fail("batch", 503, times=1)
    hub.fail("commit", 500, times=1)
    hub.fail("commit", "lose", times=1)
    _, said = push()
    repository = hub.repositories["ada/loom"]
    assert (repository.titles, repository.files) == (["Add"], FILES)
    causes = ["502", "RemoteProtocolError", "503", "ReadTimeout", "500", "RemoteProtocolError"]
    assert re.findall(r"5\d\d|\w+Error|\w+Timeout", " ".join(said)) == causes
    assert len(hub.times_of("put")) == 4


def test_each_wait_is_twice_the_last_or_what_a_rate_limit_asks(hub, monkeypatch):
    waits = []
    monkeypatch.setattr(upload, "sleep", waits.append)
    hub.fail("create", 503, times=2)
    hub.fail("preupload", 429, times=1, RateLimit='"api";r=0;t=250')
    hub.fail("put", 429, times=1, Retry_After="100")
    hub.fail("commit", 429, times=1, RateLimit='"api";r=7;t=250')  # this is not the limit that was reached
    push()
    assert waits == [2, 4, 250, 100, 32]
    assert hub.repositories["ada/loom"].files == FILES


@pytest.mark.parametrize(
    ("route", "status", "headers", "error", "message", "requests"),
    [
        ("commit", 503, {}, HubUnavailable, "503 Service Unavailable, in the last of 6 attempts", 6),
        ("commit", 429, {"Retry_After": "3600"}, HubUnavailable, "asks for a wait of 3,600 s", 1),
        ("commit", 401, {}, InputError, "401 Unauthorized.*hf auth login", 1),
        ("join", 413, {}, TreadleError, "413 .*a planned fault", 1),
    ],
    ids=["outage", "long-limit", "revoked", "too-large"],
)
def test_a_lasting_fault_ends_the_upload_and_commits_nothing(
    route, status, headers, error, message, requests, hub, monkeypatch, capfd
):
    monkeypatch.setattr(upload, "sleep", lambda seconds: None)
    hub.fail(route, status, **headers)
    with pytest.raises(error, match=message) as failure:
        push()
    assert len(hub.times_of(route)) == requests
    assert hub.repositories["ada/loom"].titles == []
    shown = f"{failure.value}{capfd.readouterr()}"
    assert TOKEN not in shown
    assert SIGNATURE not in shown


def test_with_xet_a_refusal_is_final_and_a_hub_without_it_gets_lfs(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(upload, "sleep", lambda seconds: None)
    monkeypatch.delenv("HF_HUB_DISABLE_XET")
    monkeypatch.setenv("HF_XET_CACHE", str(tmp_path / "xet"))
    hub.fail("xet", 403)
    with pytest.raises(InputError, match="403 Forbidden"):
        push()
    assert len(hub.times_of("create")) == 1
    hub.faults.clear()
    _, said = push()
    assert "so LFS is used" in said[0]
    assert hub.repositories["ada/loom"].files == FILES


def test_a_commit_by_another_makes_the_upload_look_again(hub, monkeypatch):
    monkeypatch.setattr(upload, "sleep", lambda seconds: None)
    repository = hub.add("ada/loom", files={".gitignore": b"a.safetensors"})  # which must not leave that file out
    seen = []

    def plan(branch):
        seen.append(sorted(branch.files))
        if len(seen) == 1:
            repository.commit("Add notes", {"notes.md": b"mine"})
        return Commit("Add", FILES)

    upload.upload("ada/loom", True, plan, print, progress=False)
    assert seen == [[".gitignore"], [".gitignore", "notes.md"]]
    assert repository.files.keys() == {".gitignore", "notes.md", *FILES}
