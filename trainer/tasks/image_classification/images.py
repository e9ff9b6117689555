"""Reads labelled images from class folders or a dataset, or generates them. Each is decoded when its row is read."""

import csv
import hashlib
import heapq
import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64_intdigest

from trainer.core import terminal
from trainer.core.errors import BadInput
from trainer.tasks.image_classification.keys import SYNTHETIC, ImageData
from trainer.tasks.image_classification.pixels import Pixels, decode, decoding_bytes
from trainer.tasks.keys import Source, find_source, matches
from trainer.tasks.sources import HubDataset, cached_table, files_below, stamps, warn_of_strays, without_eval

PHOTO_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"}
LABEL_COLUMNS = ("label", "labels", "class", "category")
LAYOUT = "one subfolder of images per class, for two classes or more, or a metadata.csv of file_name and label"
UNSEEN_BYTES = 50 * 2**20  # the decoding RAM assumed for images that the planner cannot inspect: 4 megapixels


@dataclass(frozen=True)
class Images:
    """A dataset whose rows are (an RGB image of the model's input size, a label)."""

    table: Any  # a `datasets` table of all sources' undecoded images; None for synthetic data
    ends: np.ndarray  # the table row at which each source ends
    digests: np.ndarray  # a hash of each image's file
    labels: np.ndarray
    classes: list[str]
    kept: np.ndarray  # the table rows in this split, each repeated as often as it appears in an epoch
    pixels: Pixels
    trains: bool = False

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        row = int(self.kept[index])
        label = int(self.labels[row])
        if self.table is None:
            image = _generate(row, label, len(self.classes))
        else:
            image = decode(*_file_at(self.table, row), self.pixels.training_side if self.trains else None)
        return self.pixels.fit(image), label

    def describe(self, index: int) -> str:
        row = int(self.kept[index])
        name = f"row {row + 1}" if self.table is None else _file_at(self.table, row)[0]
        return f"{name}: {self.classes[self.labels[row]]}"

    def fingerprint(self) -> str:
        files = b"" if self.table is None else self.digests[self.kept].tobytes()
        return hashlib.sha256(repr(self.classes).encode() + self.labels[self.kept].tobytes() + files).hexdigest()


def read_images(split: str, data: ImageData, pixels: Pixels, threads: int, classes: list[str] | None = None) -> Images:
    """Reads the images of a split's sources. Labels index into `classes`, which defaults to the classes found there."""
    if getattr(data, split) == SYNTHETIC:
        rows = np.arange(2 * data.synthetic_rows)
        own = [str(label) for label in range(data.classes or 10)]
        names = [own[row % len(own)] for row in rows]
        table, digests = None, [rows]
        kept = rows[: data.synthetic_rows] if split == "train" else rows[data.synthetic_rows :]
    else:
        import datasets

        tables, digests, own, names = [], [], [], []
        for source in data.sources(split):
            table, version, its_classes, its_names = _read_source(f"data.{split}", source, data)
            terminal.say(f"data.{split}: {len(table):,} images in {len(its_classes)} classes.")
            tables.append(table.cast_column("image", datasets.Image(decode=False)))
            digests.append(_checked_digests(tables[-1], version, threads))
            own += its_classes
            names += its_names
        table, kept = datasets.concatenate_datasets(tables), np.arange(len(names))

    classes = classes or list(dict.fromkeys(own))
    if len(classes) < 2:
        raise BadInput(f"data.train: {data.sources('train')[0]} should hold {LAYOUT}.")
    if unknown := sorted(set(own) - set(classes)):
        raise BadInput(f"data.eval has classes that data.train lacks: {', '.join(unknown):.200}.")
    label_of = {name: label for label, name in enumerate(classes)}
    labels = np.array([label_of[name] for name in names])
    return Images(table, np.cumsum(list(map(len, digests))), np.concatenate(digests), labels, classes, kept, pixels)


def _read_source(key: str, source: Source, data: ImageData) -> tuple[Any, Any, list[str], list[str]]:
    """Returns (a table of the images, a cache key that changes when they do, the class names, each image's class)."""
    import datasets

    if folders := _class_folders(key, source):
        images, strays = _list_images(key, folders, data)
        warn_of_strays(key, strays, "an image of a class")
        names, paths = map(list, zip(*images, strict=True))
        return datasets.Dataset.from_dict({"image": list(map(str, paths))}), stamps(paths), sorted(set(names)), names
    dataset = HubDataset(key, source)
    table = dataset.rows()
    columns = [name for name, feature in table.features.items() if isinstance(feature, datasets.Image)]
    image = _choose_column(dataset, table, "image", columns, columns)
    files = table.select_columns([image]).rename_columns({image: "image"})
    version = source.columns, [(part.spec, dataset.version(part.split)) for part in dataset.parts]
    return files, version, *_read_labels(dataset, table, files)


def _file_at(table: Any, row: int) -> tuple[str, Path | io.BytesIO]:
    """Returns an image's name, for messages, and its file as a path or as bytes."""
    stored = table[row]["image"]
    return stored["path"] or f"row {row + 1}", io.BytesIO(stored["bytes"]) if stored["bytes"] else Path(stored["path"])


def _checked_digests(table: Any, version: Any, threads: int) -> np.ndarray:
    """Hashes each image, and decodes it to find a broken one early. Cached until the dataset's `version` changes."""

    def check(row: int) -> dict[str, int]:
        name, file = _file_at(table, row)
        decode(name, file, at_least=1)
        content = file.read_bytes() if isinstance(file, Path) else file.getvalue()
        return {"digest": xxh3_64_intdigest(content) >> 1}  # drop one bit, as `datasets` takes only signed integers

    def generate() -> Iterator[dict[str, int]]:
        with ThreadPool(threads) as pool:
            yield from pool.imap(check, range(len(table)))

    return cached_table(generate, ["digests", version], {"digest": "int64"}).data.column(0).to_numpy()


def _generate(row: int, label: int, classes: int) -> Image.Image:
    """Makes a synthetic image: noise over a fixed pattern for each class, so that there is something to learn."""
    pattern = np.random.default_rng([classes, label]).uniform(0, 160, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
    return Image.fromarray((pattern + np.random.default_rng(row).uniform(0, 95, (32, 32, 3))).astype(np.uint8))


# Class folders


def _class_folders(key: str, source: Source) -> list[Path]:
    """Returns the source's folders of class subfolders, or [] for a hub dataset or one labelled by metadata files."""
    if source.name or source.split or source.columns:
        return []
    folders = find_source(key, source.path)
    # `datasets` looks for a metadata file in the top folder, and in each split's folder.
    for path in (path for folder in folders for path in (*folder.glob("metadata.*"), *folder.glob("*/metadata.*"))):
        with path.open(errors="replace") as file:
            header = file.readline(2**16).lower()
        if path.suffix == ".parquet" or ("file_name" in header and any(name in header for name in LABEL_COLUMNS)):
            return []
    return folders


def _list_images(key: str, folders: list[Path], data: ImageData) -> tuple[list[tuple[str, Path]], list[Path]]:
    """Returns the images as (class, file), sorted by class, and the files that were skipped."""
    images, strays = [], []
    for folder in folders:
        files = list(files_below(folder))
        subfolders: dict[str, set[str]] = {}  # class folder -> the names of its subfolders
        for path in without_eval(files, data) if key == "data.train" else files:
            parts = path.parent.relative_to(folder).parts
            if parts and path.suffix.lower() in PHOTO_SUFFIXES:
                images.append((parts[0], path))
                below = [part for part in parts if part != parts[0]]  # skip a doubled name, as in train/train/cat
                subfolders.setdefault(parts[0], set()).update(below[:1])
            else:
                strays.append(path)
        if _are_splits(subfolders):
            splits = sorted(subfolders, key=lambda name: "train" not in name.lower())
            raise BadInput(
                f"{key}: {folder} holds splits ({', '.join(splits):.200}), not classes. Name one, such as "
                f"{folder / splits[0]}. If they are classes, put each one's images directly in its folder."
            )
    if not images:
        raise BadInput(f"{key}: {folders[0]} should hold {LAYOUT}.")
    return sorted(images, key=lambda image: image[0]), strays


def _are_splits(subfolders: dict[str, set[str]]) -> bool:
    """Guesses whether these folders are splits, not classes: most have the same subfolders, or one is named train."""
    most = max(subfolders.values(), key=len, default=set())
    alike = sum(len(inner) > 1 and inner <= most for inner in subfolders.values())
    if alike > 1 and 2 * alike >= len(subfolders):
        return True
    has_test = any(name.lower() in ("test", "testing", "val", "valid", "validation") for name in subfolders)
    return any(name.lower() in ("train", "training") and (has_test or inner) for name, inner in subfolders.items())


# Datasets


def _choose_column(dataset: HubDataset, table: Any, ours: str, usual: list[str], possible: list[str]) -> str:
    """Returns the column to use as `ours` ("image" or "label"): the one in `source.columns`, or else `usual[0]`."""
    key, source = dataset.key, dataset.source
    name = source.columns.get(ours, usual[0] if usual else "")
    if name not in possible:
        raise BadInput(
            f"{key}: {source} has the columns {', '.join(table.column_names):.200}, and no {ours} column"
            f"{f' named {name}' if name else ''}. Set {key}.columns.{ours} to one that holds {ours}s."
        )
    if len(usual) > 1 and ours not in source.columns:
        terminal.warn(f"{key}: of {', '.join(usual)}, only {name} is used. {key}.columns.{ours} names another.")
    return name


def _read_labels(dataset: HubDataset, table: Any, files: Any) -> tuple[list[str], list[str]]:
    """Returns the class names, and each image's class name."""
    import datasets

    where = f"{dataset.key}: {dataset.source}"
    typed = [name for name, feature in table.features.items() if isinstance(feature, datasets.ClassLabel)]
    plain = [name for name, feature in table.features.items() if isinstance(feature, datasets.Value)]
    usual = typed or [name for name in plain if name.lower() in LABEL_COLUMNS]
    column = _choose_column(dataset, table, "label", usual, typed + plain)
    values = table.with_format("arrow")[column][:].to_pylist()
    if any(isinstance(value, float) and not value.is_integer() for value in values):
        raise BadInput(f"{where} has fractions in {column}, which cannot be classes. Name another column.")
    if column in typed:
        classes = table.features[column].names
        # An unlabelled row has the label -1. `.get` makes it None, where a list index would give the last class.
        values = list(map(dict(enumerate(classes)).get, values))
    elif in_metadata := _labels_in_metadata(dataset, column):
        paths = [file["path"] for file in files.with_format("arrow")["image"][:].to_pylist()]
        values = [in_metadata.get(path, value) for path, value in zip(paths, values, strict=True)]
    if not values or None in values or "" in values:
        raise BadInput(f"{where} has no rows, or some with no {column}. Fill it in, or name another split.")
    names = [str(int(value) if isinstance(value, float) else value) for value in values]
    if column not in typed:
        classes = sorted(set(names), key=lambda name: (len(name) if name.isdigit() else 0, name))  # 2 before 10
    return classes, names


def _labels_in_metadata(dataset: HubDataset, column: str) -> dict[str, Any]:
    """Reads each image's label as written in the metadata file. `datasets` would parse 007 as 7, and None as null."""
    names = {name for part in dataset.parts for name in dataset.listing.files[part.split]}
    labels: dict[str, Any] = {}
    for path in (dataset.download(name) for name in names if Path(name).name in ("metadata.csv", "metadata.jsonl")):
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, filter(str.strip, file))
            labels |= {os.path.normpath(path.parent / row.get("file_name", "")): row.get(column) for row in rows}
    return labels


# For the planner, which lists folders but loads no dataset


def count_classes(data: ImageData) -> int:
    """Counts the class folders. Without folders it returns data.classes, or ImageNet's 1,000 (10 if synthetic)."""
    found = [_class_folders("data.train", source) for source in data.sources("train")]
    if not all(found):
        return data.classes or (10 if data.train == SYNTHETIC else 1000)
    return len({name for folders in found for name, _ in _list_images("data.train", folders, data)[0]})


def most_decoding_bytes(source: Source, at_least: int | None) -> int:
    """Estimates the peak host RAM to decode one image, from the headers of 2,000 sampled files and the 100 largest."""
    files = (file for folder in matches(source.path) for file in files_below(folder))
    paths = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES]
    if not paths:
        return 0 if source.path == SYNTHETIC else UNSEEN_BYTES
    sample = paths[:: len(paths) // 2000 + 1]
    wider_sample = filter(Path.exists, paths[:: len(paths) // 40_000 + 1])  # sizes are cheaper to read than headers
    most = 0
    for path in {*sample, *heapq.nlargest(100, wider_sample, key=os.path.getsize)}:
        with suppress(Exception):  # a broken image is reported later, when the data is read
            most = max(most, decoding_bytes(path, at_least))
    return most
