"""Upgrades what earlier releases stored to the current form as it is read. No file is changed.

Only this module knows about releases. The first, ba2deb9, wrote no checksums, backup copies or root
marker; the second, fda193f, added those. The third, ddb3f7c, added review decisions and cumulative
regressions.
"""

import ast
import contextlib
import json
import math
import posixpath
import re
from collections.abc import Callable, Collection
from typing import Any

from shardline import storage
from shardline.settings import catalog

Values = dict[str, Any]

ADDED_COLUMNS: Values = {
    **dict.fromkeys(("needed_bytes", "bits"), 0),
    **dict.fromkeys(("given_split", "listed_as", "placed_by", "copy_group", "cells"), ""),
    "before_review": "",
}
"""The default value of each column that older tables lack."""

_FIRST_RELEASE_KEYS = {
    "checkpoints": "crc32c position variables",
    "datasets": "base class_counts classes content counts created id pixels preprocessing shards "
    "source unpacked",
    "log": "action best dataset fingerprint listing model number reason replaces run time",
    "models": "backbone classes crc32c created dataset history key parent preprocessing recipe run "
    "settings training versions",
    "registry": "operation root settings",
    "runs": "command error force given result seconds settings source time",
    "scans": "base notes source",
    "weights": "model origin",
}
_STEPS = ("scan", "shard", "train", "evaluate", "promote")


def record_predates_checksums(file: str, keys: Collection[str], backup: str) -> bool:
    """Returns whether a record may lack a checksum because the first release wrote it.

    A later record has additional keys or a copy at `backup`, and is damaged if it has no checksum.
    """
    first_keys = _FIRST_RELEASE_KEYS.get(file.partition("/")[0], "").split()
    return set(keys) <= {"format", *first_keys} and not storage.exists(backup)


def table_predates_checksums(file: str, columns: Collection[str]) -> bool:
    """Returns whether a table may lack a checksum because the first release wrote it.

    The contents of an index, a listing and a model's tables are also hashed elsewhere.
    """
    if file.startswith("shards/"):
        return "bits" not in columns
    return not file.startswith(("features/", "work/"))


def predates_marker(root: str) -> bool:
    """Returns whether all of a root's runs are from a release that wrote no root marker."""
    ids = storage.children(storage.join(root, "runs"))
    requests = (_read(root, f"runs/{id}/run.json") for id in ids)
    return not any("recorded" in request and not request.get("lost") for request in requests)


def upgrade_values(kind: str, values: Values, root: str, file: str) -> Values:
    """Returns a record's values in the current form. `kind` is the name of the record's class.

    An upgrade that does not fit the values is skipped, and schema validation reports any problem.
    """
    for upgrade in _UPGRADES.get(kind, ()):
        with contextlib.suppress(KeyError, TypeError, AttributeError):
            values = upgrade(values, root, file)
    return values


def _read(root: str, file: str) -> Values:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return dict(json.loads(storage.read(storage.join(root, file))))
    return {}


def _upgrade_champion_entry(entry: Values, root: str, file: str) -> Values:
    """Normalises model ids, which used to be logged as they were typed, such as `ID/`."""
    typed = (key for key in ("model", "best", "replaces") if entry.get(key))
    return entry | {key: posixpath.basename(posixpath.normpath(entry[key])) for key in typed}


def _upgrade_baseline_entry(entry: Values, root: str, file: str) -> Values:
    """Adds the model and the basis, which older entries lack, from the records of the run."""
    if entry.get("basis"):
        expected = entry["basis"]["expected_hardware"] or entry["basis"]["trained_on"]
        return entry | {"basis": entry["basis"] | {"expected_hardware": expected}}
    run = f"runs/{entry['run']}"
    outcome = _read(root, f"{run}/train.json") or _read(root, f"{run}/evaluate.json")
    model = outcome["result"]["model"]
    card = _read(root, f"models/{model}/model.json")
    hardware = {"kind": card["training"]["accelerator"], "replicas": card["training"]["replicas"]}
    sections = _read(root, f"{run}/run.json")["settings"].items()
    basis = {
        "settings": {f"{name}.{k}": v for name, section in sections for k, v in section.items()},
        "preprocessing": card["preprocessing"],
        "recipe": card["recipe"],
        "train_images": _read(root, f"{run}/shard.json")["result"]["splits"]["train"],
        "trained_on": hardware,
        "expected_hardware": hardware,
    }
    return entry | {"model": model, "basis": basis}


def _upgrade_run_request(request: Values, root: str, file: str) -> Values:
    """Adds the list of recorded steps. A pipeline step's record implies those of earlier steps."""
    if request.get("recorded") is not None:
        return request
    names = storage.children(storage.join(root, posixpath.dirname(file)))
    steps = [step for step in _STEPS if f"{step}.json" in names]
    if steps and request["command"] == "run":
        steps = list(_STEPS[: _STEPS.index(steps[-1]) + 1])
    return request | {"recorded": [step for step in steps if step not in request.get("lost", ())]}


def _upgrade_model_card(card: Values, root: str, file: str) -> Values:
    """Adds review thresholds that mark nothing, and turns validation accuracy into an estimate."""
    if card.get("review"):
        return card
    review: Values = {"precision": 0.95, "least_confidence": 0.0, "most_distance": None}
    training = card["training"]
    if (accuracy := training["validation_accuracy"]) is not None:
        manifest = _read(root, f"datasets/{card['dataset']}/manifest.json")
        count = sum(manifest["class_counts"]["validation"]) if manifest else 0
        training = training | {"validation": {"score": accuracy, "count": count}}
    return card | {"review": review | {"held_out": []}, "training": training}


def _upgrade_evaluation(outcome: Values, root: str, file: str) -> Values:
    """Renames a comparison's `accuracy` and `recall`, which also held average precisions."""

    def renamed(scores: Values, old: str) -> Values:
        return scores | {"score": scores[old], "challenger_score": scores[f"challenger_{old}"]}

    comparisons = [
        renamed(compared, "accuracy")
        | {"per_class": {n: renamed(row, "recall") for n, row in compared["per_class"].items()}}
        for compared in outcome["result"]["comparisons"]
    ]
    return outcome | {"result": outcome["result"] | {"comparisons": comparisons}}


def _upgrade_decision_entry(entry: Values, root: str, file: str) -> Values:
    """Sets `is_feedback` on feedback, which used to be logged like a person's decision.

    Feedback added one image, under the client's name for it. A person's image has an absolute path.
    """
    if "is_feedback" in entry or len(entry["decisions"]) != 1:
        return entry
    (decision,) = entry["decisions"]
    if not decision["file"] or decision["path"].startswith(("/", *storage.SCHEMES)):
        return entry
    return entry | {"is_feedback": True, "decisions": [decision | {"source": None}]}


_QUOTED = r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""


def _parse_score_key(text: str) -> Values:
    """Parses a key such as `test: recall for 'rose'` or `test: score where camera='b'`."""
    evidence, _, score = text.partition(": ")
    key: Values = {"evidence": evidence.partition(",")[0], "with_new_classes": "," in evidence}
    if match := re.fullmatch(f"score where (.*?)={_QUOTED}", score, re.DOTALL):
        return key | {"part": "slice", "column": match[1], "name": ast.literal_eval(match[2])}
    if match := re.fullmatch(f"(?:recall|average precision) for {_QUOTED}", score):
        return key | {"part": "class", "name": ast.literal_eval(match[1])}
    return key | {"part": "class_mean" if score == "mean recall" else "overall"}


def _upgrade_cumulative_regressions(values: Values, root: str, file: str) -> Values:
    """Converts `shortfalls`, which were keyed by a text description of each score."""
    regressions = [
        {"score": _parse_score_key(text), **old} for text, old in values["shortfalls"].items()
    ]
    return values | {"cumulative_regressions": regressions}


def _upgrade_verdict(outcome: Values, root: str, file: str) -> Values:
    verdict = _upgrade_cumulative_regressions(outcome["result"]["verdict"], root, file)
    return outcome | {"result": outcome["result"] | {"verdict": verdict}}


def _upgrade_feature_layout(values: Values, root: str, file: str) -> Values:
    """Converts a layout given as DINOv2's blocks, channels and patches into named features."""
    blocks, channels, patches = (values["layout"][key] for key in ("blocks", "channels", "patches"))
    shapes = {
        "pooled": [2 * channels],
        "earlier_blocks": [2 * channels * (blocks - 1)],
        "patches": [patches, max(1, blocks - 1) * channels],
    }
    means = [
        [start, start + channels] for start in range(channels, 2 * channels * blocks, 2 * channels)
    ]
    layout = {"shapes": {name: s for name, s in shapes.items() if s[0]}, "patch_means": means}
    return values | {"layout": layout}


def _upgrade_backbones(card: Values, root: str, file: str) -> Values:
    """Adds the backbone's description to a card that had only its name."""
    return {"backbones": [catalog.describe(card["recipe"]["model"])]} | card


_UPGRADES: dict[str, tuple[Callable[[Values, str, str], Values], ...]] = {
    "BaselineEntry": (_upgrade_baseline_entry,),
    "ChampionEntry": (_upgrade_champion_entry, _upgrade_cumulative_regressions),
    "DecisionEntry": (_upgrade_decision_entry,),
    "Description": (_upgrade_feature_layout,),
    "ModelCard": (_upgrade_model_card, _upgrade_feature_layout, _upgrade_backbones),
    "RunRequest": (_upgrade_run_request,),
    "StepOutcome[EvaluateResult]": (_upgrade_evaluation, _upgrade_verdict),
}


def head_arrays(arrays: Values) -> Values:
    """Returns the arrays of a `head.npz` by name.

    An older file has numbered arrays: the linear head's two, and then four for each other head.
    """
    if "kernel" in arrays:
        return arrays
    kernel, bias, *rest = arrays.values()
    named = {"kernel": kernel, "bias": bias}
    for number in range(len(rest) // 4):
        *layers, reading = rest[4 * number : 4 * number + 4]
        kind, reading = ("attention", reading) if reading.ndim else ("peak", reading.reshape(1, 1))
        titles = ("hidden/0", "hidden/1", "scoring/0", "reading/0")
        named |= {
            f"{number}/{kind}/{t}": a for t, a in zip(titles, [*layers, reading], strict=True)
        }
    return named


def recipe_as_hashed(recipe: Values) -> Values:
    """Returns a recipe's values with two removed fields added back, since stored keys hash them.

    The fields belonged to the head that used to be trained by gradient steps.
    """
    if recipe["mode"] != "fine_tune":
        return recipe | {"head_epochs": 0, "head_learning_rate": 0.0}
    rate = 1e-3 * math.sqrt(recipe["batch_size"] / 32)
    return recipe | {"head_epochs": 30, "head_learning_rate": rate}


def checkpoint_names(now: list[str], count: int, loss_scale: str) -> list[str]:
    """Returns the variable names for a checkpoint that stored `count` arrays without names.

    The arrays are in the order of the current names, `now`, except for the loss scaling variables,
    whose names start with `loss_scale`.
    """
    if count == len(now):
        return now
    plain = [name for name in now if not name.startswith(loss_scale)]
    at = plain.index("step")
    return plain[:at] + [f"{loss_scale}{n}" for n in range(count - len(plain))] + plain[at:]
