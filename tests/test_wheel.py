import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder
from helpers import ROOT


def test_the_wheel_carries_every_file_that_is_not_code_and_finds_them(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as zipped:
        zipped.extractall(tmp_path / "site")
    package = tmp_path / "site/edet"
    for name in ("py.typed", "report/page.html", "data/lists/kitti/small_train.txt"):
        assert (package / name).is_file()
    program = "from edet.settings import shipped; print(*shipped('experiments').values(), *shipped('tables').values())"
    found = subprocess.check_output([sys.executable, "-c", program], cwd=package.parent, text=True)
    files = [*sorted(ROOT.glob("experiments/*.yaml")), *sorted(ROOT.glob("tables/*.yaml"))]
    assert found.strip() == " ".join(str(package / file.relative_to(ROOT)) for file in files)
