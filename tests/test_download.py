"""Downloads, against a loopback server that mirrors small stand-ins for the public files."""

import hashlib
import logging
import shutil
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from helpers import kitti_line, write_kitti, write_official_coco, write_voc

from edet.cli import main
from edet.data import download as module
from edet.data.catalog import Catalog
from edet.data.checks import read_checked
from edet.data.download import SOURCES, Source, download
from edet.data.voc_coco import PUBLISHED_LISTS
from edet.errors import EdetError

DOG = ("dog", (1, 1, 20, 30))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    served, fetched, cut = tmp_path / "served", [], set()

    def path_of(key):
        path = served / SOURCES[key].url.partition("://")[2]
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def pin(key):
        monkeypatch.setitem(SOURCES, key, Source(SOURCES[key].url, hashlib.md5(path_of(key).read_bytes()).hexdigest()))

    for key, year, split, image in [
        ("voc2007", 2007, "train", "000005"),
        ("voc2007-test", 2007, "test", "000001"),
        ("voc2012", 2012, "trainval", "2008_000002"),
    ]:
        write_voc(tmp_path / key, split, {image: [DOG]}, year)
        with tarfile.open(path_of(key), "w") as archive:
            archive.add(tmp_path / key / "VOCdevkit", "VOCdevkit")
        pin(key)
    write_official_coco(tmp_path, "train2017", {number: [("zebra", [1, 1, 9, 9], 0)] for number in (7, 8, 9)})
    write_official_coco(tmp_path, "val2017", {3: []})
    for key, folder in (("coco-labels", "annotations"), ("coco-val2017", "val2017")):
        shutil.make_archive(path_of(key).with_suffix(""), "zip", tmp_path / "coco", folder)
        pin(key)
    shutil.copytree(tmp_path / "coco/train2017", served / "images.cocodataset.org/train2017")
    path_of("list-20").write_text("000001\n000000000007\n000000000009\n")
    pin("list-20")
    frames = {"000003": [kitti_line("Car", (5, 5, 60, 55))], "000001": []}
    for part in ("image", "label"):
        source = write_kitti(tmp_path, "all", frames)
        shutil.make_archive(path_of(f"kitti-{part}").with_suffix(""), "zip", source, f"training/{part}_2")
    for split, frame in zip(("train", "val"), frames, strict=True):
        path_of(f"list-{split}").write_text(frame)
        pin(f"list-{split}")

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, target):
            name, content = self.path.rpartition("/")[2], source.read()
            fetched.append(name)
            target.write(content[:100] if name in cut else content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("EDET_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield SimpleNamespace(fetched=fetched, cut=cut, path_of=path_of, pin=pin)
        server.shutdown()


def files_in(folder):
    return [path for path in folder.rglob("[!.]*") if path.is_file()]


def test_a_mixed_split_fetches_only_its_listed_images_and_only_once(mirror):
    download(["voc_coco:20"])
    assert len(read_checked(Catalog(), ["voc_coco:20"])[0].records) == 3
    archives = ["VOCtest_06-Nov-2007.tar", "annotations_trainval2017.zip", "voc_coco_20_40_test.txt"]
    assert sorted(mirror.fetched) == ["000000000007.jpg", "000000000009.jpg", *archives]
    download(["voc_coco:20"])
    assert len(mirror.fetched) == 5


def test_kitti_fetches_its_split_lists_and_only_the_archives_that_it_lacks(mirror, data_root):
    download(["kitti"])
    assert [len(split.records[0].boxes) for split in read_checked(Catalog(), ["kitti:train", "kitti:val"])] == [1, 0]
    assert sorted(mirror.fetched) == ["data_object_image_2.zip", "data_object_label_2.zip", "train.txt", "val.txt"]
    shutil.rmtree(data_root / "kitti/training/label_2")
    download(["kitti:val"])
    assert mirror.fetched[4:] == ["data_object_label_2.zip"]
    with pytest.raises(EdetError, match="not a public split"):
        download(["kitti:test"])


def test_an_experiments_training_data_is_fetched_with_its_size_said_first(mirror, caplog, monkeypatch):
    fetch, said_before = module._fetch, []
    monkeypatch.setattr(module, "_fetch", lambda *args: (said_before.append(caplog.text), fetch(*args)))
    with caplog.at_level(logging.INFO, "edet"):
        assert main(["data", "download", "--for", "eod_voc", "seed=1"]) == 0
    assert mirror.fetched == ["VOCtrainval_06-Nov-2007.tar", "VOCtrainval_11-May-2012.tar"]
    assert said_before[0].count("kB") == 2
    assert main(["data", "check", "voc2007:train", "voc2012:trainval"]) == 0


def test_a_whole_coco_part_comes_as_its_archive_and_a_killed_try_is_cleared_away(mirror, data_root):
    (data_root / "coco/.download-killed").mkdir(parents=True)
    download(["coco:val2017"])
    assert not list(data_root.glob("coco/.download-*"))
    assert sorted(mirror.fetched) == ["annotations_trainval2017.zip", "val2017.zip"]


def test_a_cut_connection_leaves_no_partial_file_and_a_second_try_finishes(mirror, data_root):
    mirror.cut.add("000000000009.jpg")
    with pytest.raises(EdetError, match=r"000000000009\.jpg.*closed early"):
        download(["voc_coco:20"])
    assert [path.name for path in (data_root / "coco/train2017").iterdir()] == ["000000000007.jpg"]
    mirror.cut.clear()
    mirror.fetched.clear()
    download(["voc_coco:20"])
    assert mirror.fetched == ["000000000009.jpg"]


def test_a_wrong_checksum_is_refused(mirror, data_root):
    mirror.path_of("voc2012").write_bytes(b"something else")
    with pytest.raises(EdetError, match="checksum"):
        download(["voc2012"])
    assert files_in(data_root) == []


def test_an_archive_cannot_unpack_outside_its_folder(mirror, data_root):
    with tarfile.open(mirror.path_of("voc2012"), "w") as archive:
        archive.addfile(tarfile.TarInfo("../../escaped"))
    mirror.pin("voc2012")
    with pytest.raises(EdetError, match="Could not unpack"):
        download(["voc2012"])
    assert files_in(data_root) == []


def test_the_users_files_are_not_replaced(mirror, data_root):
    folder = write_voc(data_root, "test", {"000001": [DOG, DOG]})
    (folder / "JPEGImages/000001.jpg").unlink()
    download(["voc2007:test"])
    assert len(read_checked(Catalog(), ["voc2007:test"])[0].records[0].boxes) == 2


@pytest.mark.parametrize("name", ["voc_coco:mine", "voc2007:tset", "coco:/nowhere/train.json", "voc207"])
def test_what_is_not_public_is_refused_before_any_request(mirror, name):
    with pytest.raises(EdetError):
        download([name])
    assert mirror.fetched == []


def test_pinned_checksums_are_those_of_the_published_lists(real_data):
    for name, file in PUBLISHED_LISTS.items():
        content = (real_data / "reference/open_set/official_splits" / file).read_bytes()
        assert hashlib.md5(content).hexdigest() == SOURCES[f"list-{name}"].md5
