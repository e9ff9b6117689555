"""Labelled images from a folder of class folders, a data set or a generator. They are decoded only when read."""

import csv
import hashlib
import heapq
import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64_intdigest

from trainer.core import terminal
from trainer.core.errors import BadInput
from trainer.tasks.image_classification.keys import ImageData
from trainer.tasks.image_classification.pixels import Pixels, decode, decoding_bytes, open_image
from trainer.tasks.keys import SYNTHETIC, Source, find_source, matches
from trainer.tasks.sources import DataSet, cached_table, files_below, stamps, warn_of_strays, without_eval

PHOTO_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif", ".tif", ".tiff", ".ppm", ".pgm"}
LABEL_COLUMNS = ("label", "labels", "class", "category")
SAMPLED_IMAGES = 2000  # the plan reads the sizes of about this many
UNSEEN_BYTES = 50 * 2**20  # assumed for decoding an image that the plan cannot see: 4 megapixels


@dataclass(frozen=True)
class Images:
    """Rows of (an RGB image of the model's size, a label)."""

    table: Any  # a `datasets` table of undecoded images; None generates them
    labels: np.ndarray
    digests: np.ndarray  # of each image's file
    classes: list[str]
    kept: np.ndarray  # the rows that this split has, each as often as it appears in an epoch
    pixels: Pixels
    trains: bool = False

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        row = int(self.kept[index])
        label = int(self.labels[row])
        if self.table is None:
            return self.pixels.fit(_generate(row, label, len(self.classes))), label
        image = decode(*_file_at(self.table, row), self.pixels.training_side if self.trains else None)
        return self.pixels.fit(image), label

    def describe(self, index: int) -> str:
        row = int(self.kept[index])
        name = f"row {row + 1}" if self.table is None else _file_at(self.table, row)[0]
        return f"{name}: {self.classes[self.labels[row]]}"

    def fingerprint(self) -> str:
        files = b"" if self.table is None else self.digests[self.kept].tobytes()
        return hashlib.sha256(repr(self.classes).encode() + self.labels[self.kept].tobytes() + files).hexdigest()


def _file_at(table: Any, row: int) -> tuple[str, Path | io.BytesIO]:
    stored = table[row]["image"]
    return stored["path"] or f"row {row + 1}", io.BytesIO(stored["bytes"]) if stored["bytes"] else Path(stored["path"])


def load_images(key: str, source: Source, data: ImageData, pixels: Pixels, threads: int) -> Images:
    if source.path == SYNTHETIC:
        classes, rows = data.classes or 10, np.arange(2 * data.synthetic_rows)
        kept = np.split(rows, 2)[key == "data.eval"]
        return Images(None, rows % classes, rows, [str(label) for label in range(classes)], kept, pixels)
    import datasets

    if found := list_classes(key, source, data):
        by_class, strays = found
        warn_of_strays(key, strays, "an image of a class")
        paths = [path for paths in by_class.values() for path in paths]
        table, names = datasets.Dataset.from_dict({"image": list(map(str, paths))}), list(by_class)
        labels = np.repeat(np.arange(len(names)), [len(paths) for paths in by_class.values()])
        version: Any = stamps(paths)
    else:
        data_set = DataSet(key, source)
        table, names, labels = _from_data_set(data_set)
        version = source.columns, [(part.spec, data_set.version(part.split)) for part in data_set.parts]
    table = table.cast_column("image", datasets.Image(decode=False))
    terminal.say(f"{key}: {len(table):,} images in {len(names)} classes.")
    return Images(table, labels, _checked_digests(table, version, threads), names, np.arange(len(table)), pixels)


def joined(parts: list[Images], classes: list[str]) -> Images:
    """Concatenates `parts`, and renumbers their labels as indices into `classes`."""
    labels = np.concatenate([np.array(list(map(classes.index, part.classes)))[part.labels] for part in parts])
    if len(parts) == 1:
        return replace(parts[0], labels=labels, classes=classes)
    import datasets

    table = datasets.concatenate_datasets([part.table for part in parts])
    digests = np.concatenate([part.digests for part in parts])
    return Images(table, labels, digests, classes, np.arange(len(table)), parts[0].pixels)


def most_decoding_bytes(source: Source, at_least: int | None) -> int:
    """The most RAM that decoding one image takes, by the headers of the largest files and of an even sample."""
    files = (file for folder in matches(source.path) for file in files_below(folder))
    paths = [file for file in files if file.suffix.lower() in PHOTO_SUFFIXES]
    if not paths:
        return 0 if source.path == SYNTHETIC else UNSEEN_BYTES
    some = filter(Path.exists, paths[:: len(paths) // (20 * SAMPLED_IMAGES) + 1])  # a file's size is quicker to get
    most, largest = 0, heapq.nlargest(100, some, key=lambda path: path.stat().st_size)
    for path in {*largest, *paths[:: len(paths) // SAMPLED_IMAGES + 1]}:
        with suppress(Exception), open_image(path, at_least) as image:  # a broken one is named when it is read
            most = max(most, decoding_bytes(image))
    return most


def list_classes(key: str, source: Source, data: ImageData) -> tuple[dict[str, list[Path]], list[Path]] | None:
    """Each class's images, and the stray files. None for a data set, on the hub or in a folder laid out like one."""
    folders = [] if source.name or source.split or source.columns else find_source(key, source.path)
    if not folders or any(map(_has_labels_in_metadata, folders)):
        return None
    by_class: dict[str, list[Path]] = {}
    strays = []
    for folder in folders:
        files = list(files_below(folder))
        inner: dict[str, set[str]] = {}  # the folders in each class's folder
        for path in without_eval(files, data) if key == "data.train" else files:
            parts = path.parent.relative_to(folder).parts
            if parts and path.suffix.lower() in PHOTO_SUFFIXES:
                by_class.setdefault(parts[0], []).append(path)
                below = [part for part in parts if part != parts[0]]  # unpacking may double it, as in train/train/cat
                inner.setdefault(parts[0], set()).update(below[:1])
            else:
                strays.append(path)
        if splits := _splits_among(inner):
            raise BadInput(
                f"{key}: {folder} holds splits ({', '.join(splits):.200}), not classes. Name one, such as "
                f"{folder / splits[0]}. If they are classes, put each one's images directly in its folder."
            )
    if not by_class:
        raise BadInput(
            f"{key}: {folders[0]} should hold one subfolder of images per class, for two classes or more, "
            "or a metadata.csv with the columns file_name and label."
        )
    return dict(sorted(by_class.items())), strays


def _splits_among(inner: dict[str, set[str]]) -> list[str]:
    """The folders, if they are splits and not classes: most hold the same class folders, or their names say so."""
    most = max(inner.values(), key=len, default=set())
    alike = [name for name, folders in inner.items() if len(folders) > 1 and folders <= most]
    train = next((name for name in inner if name.lower() in ("train", "training")), None)
    has_test = any(name.lower() in ("test", "testing", "val", "valid", "validation") for name in inner)
    if (train and (has_test or inner[train])) or (len(alike) > 1 and 2 * len(alike) >= len(inner)):
        return sorted(inner, key=lambda name: "train" not in name.lower())
    return []


def _has_labels_in_metadata(folder: Path) -> bool:
    """`datasets` reads a metadata file with a column file_name, in the folder or in that of each split."""
    for path in (*folder.glob("metadata.*"), *folder.glob("*/metadata.*")):
        with path.open(errors="replace") as file:
            header = file.readline(2**16).lower()
        if path.suffix == ".parquet" or ("file_name" in header and any(name in header for name in LABEL_COLUMNS)):
            return True
    return False


def _from_data_set(data_set: DataSet) -> tuple[Any, list[str], np.ndarray]:
    import datasets

    key, source, table = data_set.key, data_set.source, data_set.rows()

    def of_type(kind: type) -> list[str]:
        return [name for name, feature in table.features.items() if isinstance(feature, kind)]

    def column(ours: str, usual: list[str], possible: list[str]) -> str:
        if (name := source.columns.get(ours, next(iter(usual), None))) not in possible:
            raise BadInput(
                f"{key}: {source} has the columns {', '.join(table.column_names):.200}, and no {ours} column"
                f"{f' named {name}' if name else ''}. Set {key}.columns.{ours} to one that holds {ours}s."
            )
        if usual[1:] and ours not in source.columns:
            terminal.warn(f"{key}: of {', '.join(usual)}, only {name} is used. {key}.columns.{ours} names another.")
        return str(name)

    typed, plain = of_type(datasets.ClassLabel), of_type(datasets.Value)
    image = column("image", of_type(datasets.Image), of_type(datasets.Image))
    label = column("label", typed or [name for name in plain if name.lower() in LABEL_COLUMNS], typed + plain)
    images = table.select_columns([image]).rename_columns({image: "image"})
    values = table.select_columns([label]).with_format("arrow")[:].column(0).to_pylist()
    if any(isinstance(value, float) and not value.is_integer() for value in values):
        raise BadInput(f"{key}: in {source}, {label} has fractions, so it holds no classes. Name another column.")
    if label not in typed and (texts := _labels_as_typed(data_set, label)):
        files = images.with_format("arrow")[:].column(0).to_pylist()
        values = [texts.get(file["path"], value) for file, value in zip(files, values, strict=True)]
    if not values or not {None, "", -1 if label in typed else None}.isdisjoint(values):
        raise BadInput(f"{key}: {source} has no rows, or some with no {label}. Fill it in, or name another split.")
    if label in typed:
        return images, table.features[label].names, np.array(values)
    values = [str(int(value) if isinstance(value, float) else value) for value in values]
    names = sorted(set(values), key=lambda name: (len(name) if name.isdigit() else 0, name))  # 2 before 10
    numbers = {name: number for number, name in enumerate(names)}
    return images, names, np.array([numbers[value] for value in values])


def _labels_as_typed(data_set: DataSet, column: str) -> dict[str, Any]:
    """Each image's label in its metadata file. `datasets` would turn the class 007 into 7, and None into null."""
    names = {name for part in data_set.parts for name in data_set.listing.files[part.split]}
    labels = {}
    for path in (data_set.download(name) for name in names if Path(name).name in ("metadata.csv", "metadata.jsonl")):
        with path.open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, filter(str.strip, file)):
                labels[os.path.normpath(path.parent / row.get("file_name", ""))] = row.get(column)
    return labels


def _checked_digests(table: Any, version: Any, threads: int) -> np.ndarray:
    """Decodes every image, so that a broken one is named before the run. It is done once for each `version`."""

    def check(row: int) -> dict[str, int]:
        name, file = _file_at(table, row)
        decode(name, file, at_least=1)
        content = file.read_bytes() if isinstance(file, Path) else file.getvalue()
        return {"digest": xxh3_64_intdigest(content) >> 1}  # `datasets` takes only signed integers

    def generate() -> Iterator[dict[str, int]]:
        with ThreadPool(threads) as pool:
            yield from pool.imap(check, range(len(table)))

    return cached_table(generate, ["digests", version], {"digest": "int64"}).data.column(0).to_numpy()


def _generate(row: int, label: int, classes: int) -> Image.Image:
    """Noise over a pattern of the class's own, so that there is something to learn."""
    pattern = np.random.default_rng([classes, label]).uniform(0, 160, (4, 4, 3)).repeat(8, 0).repeat(8, 1)
    return Image.fromarray((pattern + np.random.default_rng(row).uniform(0, 95, (32, 32, 3))).astype(np.uint8))
