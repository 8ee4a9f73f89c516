"""What the Terraform module in deploy/ says."""

import re
from pathlib import Path

import hcl2

FOLDER = Path(__file__).parents[2] / "deploy"


def _plain(value):
    """The parser keeps the quotes of strings."""
    if isinstance(value, dict):
        return {_plain(k): _plain(v) for k, v in value.items() if not k.startswith("__")}
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.strip('"') if isinstance(value, str) else value


def _blocks(kind):
    files = (_plain(hcl2.loads(file.read_text())) for file in FOLDER.glob("*.tf"))
    return [block for file in files for block in file.get(kind, ())]


def resources():
    """By type and name."""
    return {
        (kind, name): body
        for block in _blocks("resource")
        for kind, named in block.items()
        for name, body in named.items()
    }


def grants():
    """Each as (who, resource, role)."""
    (roles,) = (block["roles"] for block in _blocks("locals") if "roles" in block)
    found = set()
    for (kind, name), body in resources().items():
        if name == "agent":
            continue
        if "iam" in kind and body["role"].startswith("roles/"):
            assert "google_service_account.pipeline" in body["member"]
            found.add(("pipeline", name, body["role"]))
        elif "iam" in kind:
            assert body["for_each"] == f"${{local.grants.{name}}}"
            assert f".{name}" in str({k: v for k, v in body.items() if k != "for_each"})
            found |= {(who, name, role) for who, held in roles[name].items() for role in held}
    return found


def apis():
    return set(re.findall(r"\w+", resources()["google_project_service", "api"]["for_each"])) - {
        "toset"
    }


def settings_keys():
    (value,) = (block["settings"]["value"] for block in _blocks("output") if "settings" in block)
    return re.findall(r'"(\w+\.\w+)"\s*[:=]', value)
