import json
import signal

import pytest

from shardline import InputError
from shardline.registry import champion, journal, outcomes
from shardline.steps import promoting
from tests import helpers
from tests.helpers import SMALL, cli, cli_json, flags

SETTINGS = {**SMALL, "model.name": "user_models:fragile"}


@pytest.mark.slow
def test_five_runs(tmp_path, root):
    source = tmp_path / "source"
    helpers.make_source(source / "train", 30)
    helpers.make_source(source / "test", 12)

    def state():
        statuses = [outcomes.summary(run).status for run in journal.all_runs(str(root))]
        return champion.current(str(root)).model, statuses

    first = helpers.run(source, root, SETTINGS)["training"]["model"]
    assert state() == (first, ["promoted"])

    helpers.run(source, root, SETTINGS)
    assert state() == (first, ["promoted", "unchanged"])

    helpers.make_source(source / "train", 10, start=30)
    more = helpers.run(source, root, SETTINGS)
    second = more["training"]["model"]
    assert more["dataset"]["decoded"] == 30
    assert second != first
    assert state() == (second, ["promoted", "unchanged", "promoted"])

    for name, colour in zip(["green", "red", "blue"], helpers.COLOURS.values(), strict=True):
        helpers.make_source(source / "train", 100, {name: colour}, start=1000)
    helpers.run(source, root, SETTINGS)
    assert state() == (second, ["promoted", "unchanged", "promoted", "kept"])

    for mislabelled in source.glob("train/*/1???.*"):
        mislabelled.unlink()
    helpers.make_source(source / "train", 5, start=40)
    command = ["run", source, "--root", root, *flags(SETTINGS)]
    crashed = cli(*command, env={"STOP": f"{signal.SIGKILL.name} 45"}, status=1)
    assert "train step ended without a result" in crashed.stderr
    assert state() == (second, ["promoted", "unchanged", "promoted", "kept", "failed"])
    retried = helpers.run(source, root, SETTINGS)
    assert retried["dataset"]["decoded"] == 0
    assert retried["training"]["resumed_from_step"] > 0
    assert state() == (
        retried["training"]["model"],
        ["promoted", "unchanged", "promoted", "kept", "failed", "promoted"],
    )

    table = cli("status", "--root", root, "--max-age", "26h").stdout.splitlines()
    assert [line.split()[2] for line in table[2:]] == state()[1]
    assert "100.0%" in table[2]
    assert "gate.margin" in table[5]


@pytest.mark.slow
def test_rollback_holds_until_a_new_model_or_a_person_says_otherwise(source, root):
    with pytest.raises(InputError, match="no earlier champion"):
        promoting.rollback(str(root))
    first, second, third = (
        helpers.run(source, root, {**helpers.LINEAR, "train.seed": seed})["training"]["model"]
        for seed in range(3)
    )
    assert cli_json("rollback", "--root", root) == {
        "champion": second,
        "previous": third,
        "registered": None,
    }
    assert helpers.run(source, root, {**helpers.LINEAR, "train.seed": 2})["status"] == "unchanged"
    rejudged = helpers.run(source, root, {**helpers.LINEAR, "train.seed": 2, "gate.margin": 0.5})
    assert rejudged["status"] == "kept"
    assert "rolled back" in rejudged["reason"]
    assert promoting.rollback(str(root)).champion == first
    assert promoting.promote_by_hand(str(root), third).champion == third
    assert promoting.rollback(str(root)).champion == first
    assert "no model 'nonesuch'" in cli("promote", "nonesuch", "--root", root, status=2).stderr
    assert len(cli_json("status", "--root", root)["champions"]) == 7


def test_max_age_counts_only_runs_that_finished(source, root):
    assert "never" in cli("status", "--root", root, "--max-age", "1d", status=1).stderr
    ended = helpers.run(source, root, helpers.LINEAR)
    assert not cli_json("status", "--root", root, "--max-age", "1d")["stale"]
    for file in root.glob(f"runs/{ended['id']}/*.json"):
        file.write_text(
            json.dumps({**json.loads(file.read_text()), "time": "2020-01-01T00:00:00+00:00"})
        )
    with pytest.raises(InputError):
        helpers.run(source / "missing", root)
    assert cli_json("status", "--root", root, "--max-age", "1d", status=1)["stale"]
