import re
from pathlib import Path

import pytest

from shardline import InputError
from shardline.settings import Settings, parsing

REPOSITORY = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("train.epoch=3", "Did you mean 'train.epochs'"),
        ("epochs=3", "Did you mean 'train.epochs'"),
        ("data.batch_size=3", "Did you mean 'train.batch_size'"),
        ("train=3", "It is a section"),
        ("train.epochs", "expects key=value"),
        ("train.epochs=0", "train.epochs='0': expected greater than or equal to 1, or 'auto'"),
        ("train.batch_size=32.5", "train.batch_size='32.5'"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("train.augment=flip", "'none', 'crop' or 'crop_flip'"),
        ("model.name=resnet-18", "did you mean resnet18"),
        ("data.pattern=(cat", "expected a regular expression, but: missing )"),
        ("data.pattern=[a-z]+", "expected the group (?P<label>...)"),
        ("data.bit_depth=17", "less than or equal to 16"),
        ("data.test=0.9", "add up to less than 1"),
        ("train.accelerator=v9-4", "such as v5e-4"),
    ],
)
def test_a_bad_setting_is_named_with_the_way_out(assignment, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parsing.from_command_line(None, [assignment])


def test_labels_in_settings_stay_text(tmp_path):
    file = tmp_path / "settings.yaml"
    file.write_text("data:\n  ignore_labels: [007, no]\n  rename_labels: {1.0: yes, null: 0}\n")
    typed = ["data.ignore_labels=007, no", "data.rename_labels={1.0: yes, null: 0}"]
    for settings in (
        parsing.from_command_line(str(file), []),
        parsing.from_command_line(None, typed),
    ):
        assert settings.data.ignore_labels == ["007", "no"]
        assert settings.data.rename_labels == {"1.0": "yes", "null": "0"}


def test_an_integer_may_arrive_as_a_float_but_not_as_a_fraction_or_boolean():
    assert parsing.build({"train": {"batch_size": 32.0}}).train.batch_size == 32
    for value in (32.5, True):
        with pytest.raises(InputError, match="batch_size"):
            parsing.build({"train": {"batch_size": value}})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_set_wins_over_the_file_whose_keys_may_be_nested_or_dotted(tmp_path, encoding):
    file = tmp_path / "settings.yaml"
    file.write_text(
        "train:\r\n  epochs: 3\r\n  learning_rate: 1e-3\r\ndata.test: 0.2\r\n", encoding
    )
    settings = parsing.from_command_line(str(file), ["train.epochs = 7"])
    assert settings.train.epochs == 7
    assert settings.train.learning_rate == 1e-3
    assert settings.data.test == 0.2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  epochs: 3\ntrain:\n  seed: 1\n", "line 3.*'train' is given twice"),
        ("train:\n\tepochs: 3\n", "line 2"),
        ("train.epochs=3", "key: value"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        parsing.from_command_line(str(tmp_path / "settings.yaml"), [])


def test_settings_survive_becoming_pipeline_parameters():
    settings = parsing.build({"train.epochs": 3, "train.seed": 5, "data.image_size": 64})
    typed, others = parsing.to_parameters(settings)
    assert others == {"train.seed": 5}
    assert parsing.build(others, parsing.from_parameters(typed)) == settings


def test_every_setting_is_documented():
    page = (REPOSITORY / "docs/settings.md").read_text()
    assert [key for key in parsing.KEYS if f"`{key}`" not in page] == []


@pytest.mark.parametrize("file", sorted(REPOSITORY.glob("examples/*.yaml")), ids=lambda f: f.name)
def test_the_example_configs_are_valid(file):
    assert parsing.from_command_line(str(file), []) != Settings()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tracking.mlflow", "https://me:hunter2@mlflow.example"),
        ("notify.webhook", ["https://hooks.example/hunter2"]),
    ],
)
def test_a_refused_address_is_not_repeated_with_its_secret(key, value):
    with pytest.raises(InputError, match=key) as refusal:
        parsing.build({key: value})
    assert "hunter2" not in str(refusal.value)
