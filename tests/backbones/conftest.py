from pathlib import Path

import pytest

from tests.fakes.hub import Hub

REFERENCES = Path(__file__).parent / "references"


def files_of(name):
    return {file.name: file.read_bytes() for file in (REFERENCES / name).iterdir()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub for this process, with tiny models in the places of DINOv2 and SigLIP 2."""
    from huggingface_hub import constants

    with Hub(files_of("timm_dinov2_registers")) as hub:
        hub.by_owner["google"] = files_of("siglip")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache/hub"),
            "HF_ASSETS_CACHE": str(tmp_path / "cache/assets"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield hub
