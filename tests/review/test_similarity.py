import numpy as np

from shardline.records.features import FeatureLayout
from shardline.review.similarity import Baseline, Similarity
from tests import helpers
from tests.helpers import COLOURS, picture, put


def test_one_shared_rare_patch_outweighs_a_like_whole():
    rng = np.random.default_rng(0)
    layout = FeatureLayout(shapes={"pooled": (64,), "earlier_blocks": (64,), "patches": (8, 32)})
    features = rng.normal(size=(270, layout.width)).astype(np.float32)
    patches = layout.split(features)["patches"]
    patches[:] = rng.normal(size=(6, 32))[rng.integers(0, 6, (270, 8))] + 0.2 * patches
    patches[:5, :3] += 3 * rng.normal(size=32).astype(np.float32)
    measure = Similarity(features[:1], Baseline(features[70:], layout))
    assert set(np.argsort(-measure.scores(features[1:70]))[:4]) == {0, 1, 2, 3}


def test_the_command_lists_the_best_first_without_the_example(root, tmp_path):
    new = helpers.make_source(tmp_path / "new", 4)
    put(new / "bad.png", b"no image")
    example = put(new / "example.png", picture("example", COLOURS["green"]))
    done = helpers.cli(
        "similar", example, "--in", "new", "--root", root, "--top-k", 4, cwd=tmp_path
    )
    assert [line.split()[1][:10] for line in done.stdout.splitlines()[1:]] == ["new/green/"] * 4
    assert "bad.png" in done.stderr
    refusal = helpers.cli("similar", new / "bad.png", "--in", new, "--root", root, status=2)
    assert "bad.png" in refusal.stderr
