"""What a container is given of this machine."""

from shardline.pipelines.containers import folders_to_mount
from shardline.pipelines.request import Request
from shardline.settings import parsing


def test_a_mistyped_path_does_not_open_the_folder_above_it(tmp_path):
    source, root, home = (tmp_path / name for name in ("source", "root", "home"))
    for folder in (source, home / "more"):
        folder.mkdir(parents=True)

    def mounted(unlabelled):
        settings = parsing.build({"data.unlabelled": str(unlabelled)})
        request = Request(source=str(source), root=str(root), settings=settings, run_id="run")
        return folders_to_mount(request).keys() - {str(source), str(root)}

    assert mounted(home / "more") == mounted(home / "more/*.jpg") == {str(home / "more")}
    assert mounted(home / "moer") == set()
