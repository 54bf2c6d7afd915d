"""Fetching public data into `EDET_DATA`, in its official layout. Only what is missing is fetched."""

import hashlib
import http.client
import logging
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.request import Request, urlopen

from filelock import FileLock
from torchvision.datasets import Kitti
from torchvision.datasets.voc import DATASET_YEAR_DICT
from tqdm import tqdm

from edet.data import voc, voc_coco
from edet.data.catalog import Catalog, is_own, parse_name, reader_of, set_names, without_view
from edet.data.checks import first_gap
from edet.data.coco import files_of
from edet.errors import EdetError, MissingDataError
from edet.files import atomic
from edet.progress import progress_bar

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    url: str
    md5: str | None = None


_COCO = "http://images.cocodataset.org"
_LISTS = (
    "https://raw.githubusercontent.com/roywang021/EOD/fbb778910370e4fb2b31f5f43b92001b99eb1a5f"
    "/datasets/voc_coco_ann/ImageSets/Main"
)
_COCO_MD5 = {"train2017": "cced6f7f71b7629ddf16f17bbcfab6b2", "val2017": "442b8da7639aecaf257c1dceb8ba8c80"}
_LIST_MD5 = {
    "20": "db5ca233c1c347f1b693767815c2662e",
    "40": "14231d2c4b68e220dbcc9d9f8b187b7b",
    "60": "daafc5a71f64686fbf4f508d6380706b",
    "2500": "fe8b74c4f1d7c8789aec255ef3523579",
    "5000": "35cb728bd9da3980ec05dc4a73b42d61",
    "20000": "e4f0687621f7881421c1bdc9d9a9574f",
}
# Chen et al.'s split of KITTI's labelled frames.
_KITTI_LISTS = (
    "https://raw.githubusercontent.com/Banconxuan/RTM3D/888c379e79d8a6d134f06a9b7d669118679e06dc"
    "/src/tools/kitti-object-eval-python/ImageSets"
)
_KITTI_LIST_MD5 = {"train": "a46f258f490af8d52f86af9ca832e1f4", "val": "f747bad12c0ac758ff4bdca1093bf5d5"}
SOURCES = {
    **{
        f"voc{key}": Source(DATASET_YEAR_DICT[key]["url"], DATASET_YEAR_DICT[key]["md5"])
        for key in ("2007", "2007-test", "2012")
    },
    "coco-labels": Source(f"{_COCO}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c"),
    **{f"coco-{part}": Source(f"{_COCO}/zips/{part}.zip", md5) for part, md5 in _COCO_MD5.items()},
    **{f"list-{name}": Source(f"{_LISTS}/{file}", _LIST_MD5[name]) for name, file in voc_coco.PUBLISHED_LISTS.items()},
    **{f"list-{name}": Source(f"{_KITTI_LISTS}/{name}.txt", md5) for name, md5 in _KITTI_LIST_MD5.items()},
    # KITTI publishes no checksums, but a zip checks each file as it is unpacked.
    **{f"kitti-{part}": Source(f"{Kitti.data_url}data_object_{part}_2.zip") for part in ("image", "label")},
}
_VOC_ARCHIVES = {
    **{f"voc2007:{split}": "voc2007" for split in ("train", "val", "trainval")},
    **{f"voc2007:{split}": "voc2007-test" for split in ("test", "small_val", "small_test")},
    **{f"voc2012:{split}": "voc2012" for split in ("train", "val", "trainval")},
}
_WHOLE_SETS = {
    "voc2007": ("trainval", "test"),
    "voc2012": ("trainval",),
    "coco": voc_coco.COCO_PARTS,
    "voc_coco": tuple(voc_coco.PUBLISHED_LISTS),
    "kitti": tuple(_KITTI_LIST_MD5),
    "shapes": ("train",),
}
_TYPICAL_IMAGE_BYTES = 163_000  # train2017 is 19.3 GB in 118,287 images
_TIMEOUT_SECONDS, _THREADS, _IMAGE_ATTEMPTS = 60, 16, 3


def download(names: Iterable[str]) -> None:
    """Makes each `NAME:SPLIT` readable, images included. A bare NAME stands for all its published splits."""
    catalog = Catalog()
    specs = []
    for name in names:
        whole = module.SPLITS[:1] if name in set_names() and (module := reader_of(name)) else _WHOLE_SETS.get(name)
        specs += [f"{name}:{split}" for split in whole] if whole else [without_view(name)]
    missing = {spec: gap for spec in specs if (gap := first_gap(catalog, spec))}
    if not missing:
        return
    for spec, gap in missing.items():
        _require_public(catalog, spec, gap)
    catalog.root.mkdir(parents=True, exist_ok=True)
    with FileLock(catalog.root / ".download.lock"):
        # Which archives and images these splits need is only known from its list.
        for spec in missing:
            name, split = parse_name(spec)
            if name in ("kitti", "voc_coco") and not (id_list := catalog.id_list(name, split)).exists():
                log.info("Fetching the list of %s (under 1 MB).", spec)
                _fetch(SOURCES[f"list-{split}"], id_list)
        archives = {key: folder for spec in missing for key, folder in _archives_for(catalog, spec).items()}
        _fetch_archives(archives)
        _fetch_coco_images(catalog, {path for spec in missing for path in catalog.read(spec).absent_images()})


def _require_public(catalog: Catalog, spec: str, gap: MissingDataError) -> None:
    name, split = parse_name(spec)
    if reader_of(name) or is_own(spec):
        raise gap
    if name == "coco":
        public = split in voc_coco.COCO_PARTS
    elif name in ("kitti", "voc_coco"):  # the user's own list names public images too
        public = split in _WHOLE_SETS[name] or catalog.id_list(name, split).exists()
    else:
        public = spec in _VOC_ARCHIVES
    if not public:
        raise EdetError(f"{spec} is not a public split that edet can download, and {gap.what}.")


def _archives_for(catalog: Catalog, spec: str) -> dict[str, Path]:
    """The keys of `SOURCES` that an incomplete split needs, each with the folder to unpack it in."""
    name, split = parse_name(spec)
    if spec in _VOC_ARCHIVES:
        return {_VOC_ARCHIVES[spec]: catalog.root}
    if name == "kitti":
        frames, folder = set(voc.read_ids(catalog.id_list(name, split))), catalog.root / name
        stems = {part: {path.stem for path in folder.glob(f"training/{part}_2/*")} for part in ("label", "image")}
        return {f"kitti-{part}": folder for part, present in stems.items() if frames - present}
    archives, coco = {}, catalog.root / "coco"
    if name == "coco":
        parts: tuple[str, ...] = (split,)
        if not (coco / split).is_dir():  # a folder that is partly there is filled image by image
            archives[f"coco-{split}"] = coco
    else:
        ids = voc.read_ids(catalog.id_list(name, split))
        voc_ids = [image_id for image_id in ids if not voc_coco.is_coco_id(image_id)]
        parts = voc_coco.COCO_PARTS if len(voc_ids) < len(ids) else ()
        folder = catalog.voc_folder("voc2007")
        if not all(file.exists() for image_id in voc_ids for file in voc.files_of(folder, image_id)):
            archives["voc2007-test"] = catalog.root
    if not all(files_of(catalog.root, part)[0].exists() for part in parts):
        archives["coco-labels"] = coco
    return archives


def _fetch_archives(archives: dict[str, Path]) -> None:
    sizes = {key: _remote_size(SOURCES[key].url) for key in archives}
    for key, folder in archives.items():
        log.info("To download: %s, %s, into %s", _located(SOURCES[key].url), _size_text(sizes[key]), folder)
    for key, folder in archives.items():
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(".download-*"):  # a killed command's gigabytes
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".download-") as scratch:
            archive = Path(scratch) / SOURCES[key].url.rpartition("/")[2]
            with progress_bar(desc=archive.name, total=sizes[key], unit="B", unit_scale=True) as bar:
                _fetch(SOURCES[key], archive, bar.update)
            _unpack(archive, folder)


def _unpack(archive: Path, folder: Path) -> None:
    """Files appear whole or not at all, only inside `folder`, and never replace one that is there."""
    try:
        for name, content in _files_in(archive):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise EdetError(f"Could not unpack {archive.name}: {name} would lie outside {folder}.")
            if not (folder / name).exists():
                with atomic(folder / name, durable=False) as scratch, scratch.open("wb") as file:
                    shutil.copyfileobj(content, file)
    except (EOFError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise EdetError(f"Could not unpack {archive.name}: {error}") from error


def _files_in(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Regular files only, so no links."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            yield from ((item.filename, zipped.open(item)) for item in zipped.infolist() if not item.is_dir())
    else:
        with tarfile.open(archive) as tar:
            yield from ((item.name, file) for item in tar if item.isfile() and (file := tar.extractfile(item)))


def _fetch_coco_images(catalog: Catalog, paths: set[Path]) -> None:
    coco = catalog.root / "coco"
    if strays := [path for path in paths if path.parent.parent != coco]:
        raise EdetError(f"The downloaded data lacks {strays[0]}.")
    if not paths:
        return
    log.info(
        "To download: %s COCO images, about %s, into %s",
        f"{len(paths):,}",
        _size_text(len(paths) * _TYPICAL_IMAGE_BYTES),
        coco,
    )

    def fetch_image(path: Path) -> None:
        for attempts_left in reversed(range(_IMAGE_ATTEMPTS)):  # among thousands of requests a few do fail
            try:
                return _fetch(Source(f"{_COCO}/{path.parent.name}/{path.name}"), path)
            except EdetError:
                if not attempts_left:
                    raise

    with ThreadPoolExecutor(_THREADS) as pool:
        for _ in progress_bar(pool.map(fetch_image, sorted(paths)), desc="COCO images", total=len(paths)):
            pass


def _located(url: str) -> str:
    """With EDET_MIRROR set, `http://host/path` is fetched from `MIRROR/host/path`."""
    mirror = os.environ.get("EDET_MIRROR")
    return f"{mirror.rstrip('/')}/{url.partition('://')[2]}" if mirror else url


def _failure(url: str, cause: object) -> EdetError:
    return EdetError(f"Could not download {_located(url)}: {cause}. Run the command again; finished files are kept.")


def _remote_size(url: str) -> int | None:
    try:
        with urlopen(Request(_located(url), method="HEAD"), timeout=_TIMEOUT_SECONDS) as response:
            return int(response.headers.get("Content-Length", 0)) or None
    except (OSError, http.client.HTTPException) as error:
        raise _failure(url, error) from error


def _size_text(size: int | None) -> str:
    return "size not given by the server" if size is None else tqdm.format_sizeof(size, "B")


def _fetch(source: Source, path: Path, advance: Callable[[int], Any] = lambda _: None) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    try:
        with urlopen(_located(source.url), timeout=_TIMEOUT_SECONDS) as response, atomic(path) as scratch:
            with scratch.open("wb") as file:
                while block := response.read(2**20):
                    digest.update(block)
                    advance(file.write(block))
            if response.length:
                raise _failure(source.url, "the connection closed early")
            if source.md5 not in (None, digest.hexdigest()):
                raise _failure(source.url, "its checksum is not the published one")
    except (OSError, http.client.HTTPException) as error:
        raise _failure(source.url, error) from error
