import pytest
import yaml

from edet.config import Config, load_config, shipped_experiments
from edet.errors import EdetError


@pytest.mark.parametrize("name", shipped_experiments())
def test_shipped_experiments_load_and_survive_being_saved(name):
    config = load_config(name)
    assert config.description and Config.model_validate(yaml.safe_load(config.to_yaml())) == config


@pytest.mark.parametrize("size", ["voc", "voc_small"])
def test_eod_differs_from_its_baseline_in_the_head_alone(size):
    differences = load_config(f"eod_{size}").differences(load_config(f"frcnn_{size}"))
    assert all(key.startswith(("model.head.", "description")) for key in differences)


def test_overrides_as_people_type_them():
    config = load_config(
        "eod_voc",
        ["train.learning_rate=1e-4", "data.test=[voc_coco:20, voc_coco:40]", "data.val=voc2007:val"],
    )
    assert (config.train.learning_rate, config.data.test, config.data.val) == (
        1e-4,
        ("voc_coco:20", "voc_coco:40"),
        ("voc2007:val",),
    )


def test_another_head_starts_from_its_own_defaults():
    assert load_config("eod_voc_small", ["model.head.name=softmax"]).model == load_config("frcnn_voc_small").model


def test_a_users_file_may_build_on_a_shipped_one(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(b"\xef\xbb\xbfbase: eod_voc_small\r\nseed: 3\r\n")
    assert load_config(path).differences(load_config("eod_voc_small")) == {"seed": (3, 0)}


@pytest.mark.parametrize(
    ("experiment", "override", "message"),
    [
        ("eod_vok", "seed=1", "Did you mean 'eod_voc'"),
        ("eod_voc", "train.step=1", "Did you mean 'steps'"),
        ("eod_voc", "model.head.kl_treshold=1", "Did you mean 'kl_threshold'"),
        ("eod_voc", "model.head.name=dirichelt", "Did you mean 'dirichlet'"),
        ("eod_voc", "data.test=[voc207:test]", "Did you mean 'voc2007'"),
        ("eod_voc", "model.head.kl_ramp=[20000,30000]", "fractions of the run"),
        ("eod_voc", "train.steps=0", "train.steps"),
        ("eod_voc", "train.steps", "key=value"),
        ("eod_voc", "seed=!!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_mistakes_are_named(experiment, override, message):
    with pytest.raises(EdetError, match=message):
        load_config(experiment, [override])
