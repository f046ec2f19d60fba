"""Other tools' keys for uploading to the hub. The expected values follow those tools, but are private by default."""

import pytest
import yaml

from hub_standin import TOKEN

LF, AXOLOTL = "llamafactory", "axolotl"
PUSH = "push_to_hub: true, hub_model_id: ada/loom"


@pytest.mark.parametrize(
    ("tool", "keys", "expected"),
    [
        (AXOLOTL, "hub_model_id: ada/loom", ("ada/loom", True, True)),
        (AXOLOTL, "hub_model_id: ada/loom, hub_strategy: end, hub_revision: trial", ("ada/loom@trial", True, False)),
        (AXOLOTL, "hub_model_id: null, hub_strategy: every_save", None),
        (AXOLOTL, "hub_model_id: <your name>/loom, hub_strategy: checkpoint", None),
        (LF, PUSH, ("ada/loom", True, True)),
        (LF, f"{PUSH}, hub_private_repo: false, hub_revision: main, hub_always_push: true", ("ada/loom", False, True)),
        (LF, f"{PUSH}, hub_strategy: all_checkpoints, export_hub_model_id: ada/other", ("ada/loom", True, True)),
        (LF, "push_to_hub: true, output_dir: saves/flax/", ("flax", True, True)),
        (LF, "hub_model_id: ada/loom, hub_private_repo: false", None),
        (LF, "push_to_hub: false, hub_model_id: ada/loom, export_hub_model_id: ada/other", None),
        (LF, "export_hub_model_id: ada/other", ("ada/other", True, False)),
    ],
)
def test_the_keys_become_output_hub(tool, keys, expected, imported):
    hub = imported(tool, yaml.safe_load(f"{{{keys}}}")).recipe.output.hub
    assert (hub and (hub.name, hub.private, hub.every_save)) == expected


def test_what_differs_is_said_and_no_token_is_copied(foreign, command):
    keys = yaml.safe_load(f"{{{PUSH}, hub_strategy: checkpoint, hub_token: {TOKEN}, hf_hub_token: {TOKEN}}}")
    out, errors = command("import", foreign(LF, keys))
    assert TOKEN not in out + errors
    assert yaml.safe_load(out)["output"]["hub"] == {"name": "ada/loom", "every_save": True}
    for note in ("hub_token, hf_hub_token: no token is copied", "the repository is private", "but no checkpoint"):
        assert note in out


def test_an_override_turns_the_upload_off_or_redirects_it(imported):
    keys = {"hub_model_id": "ada/loom", "hub_strategy": "every_save"}
    assert imported(AXOLOTL, keys, "output.hub=null").recipe.output.hub is None
    assert imported(AXOLOTL, keys, "output.hub.name=ada/mine").recipe.output.hub.name == "ada/mine"
    assert imported(AXOLOTL, keys, "output.hub=ada/mine").recipe.output.hub.name == "ada/mine"
