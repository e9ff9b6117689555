import json
from collections import Counter

import datasets
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

import trainer
from tests.support.reference import metrics
from trainer.cli import commands, export
from trainer.tasks.image_classification.model import CNNTransformer
from trainer.tasks.image_classification.task import ImageClassification

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
HERE = {"task": "image_classification", "hardware": {"card": "cpu"}, "wandb": {"mode": "disabled"}}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("digits"), load_digits()
    for number, (image, label) in enumerate(zip(data.images, data.target, strict=True)):
        (folder / NAMES[label]).mkdir(exist_ok=True)
        Image.fromarray((image * 15).astype(np.uint8)).save(folder / NAMES[label] / f"{number}.png")
    return folder


def task_on(train, **data):
    return ImageClassification({"size": "tiny", "image_size": 16}, {"train": str(train), **data})


def predicted(run, file, capsys):
    capsys.readouterr()
    commands.predict([str(run), str(file)])
    return capsys.readouterr().out


def test_base_has_93_million_parameters_and_any_image_size_works():
    with torch.device("meta"):
        assert sum(p.numel() for p in CNNTransformer("base", 10).parameters()) == pytest.approx(93e6, rel=0.03)
    assert [CNNTransformer("tiny", 3)(torch.zeros(2, 3, *size)).shape for size in ((1, 1), (37, 90))] == [(2, 3)] * 2


def test_tiny_learns_the_digits_and_exports_their_names(digits, tmp_path):
    recipe = {"model": {"size": "tiny", "image_size": 16}, "data": {"train": digits, "eval": 200}, "output": tmp_path}
    result = trainer.fit(HERE | recipe | {"train": {"lr": 2e-3, "epochs": 3, "warmup_steps": 10}})
    assert result.metrics["eval/accuracy"] > 0.9
    assert list(json.loads((tmp_path / "model/config.json").read_text())["id2label"].values()) == sorted(NAMES)


@pytest.mark.parametrize(
    ("kind", "shape", "stage"),
    [
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}, 3),
        ("mobilevit", {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7}, 0),
        ("cvt", {"embed_dim": [8] * 3, "num_heads": [1] * 3, "depth": [1, 2, 3]}, 2),
    ],
)
def test_a_transformers_classifier_gets_a_new_head(kind, shape, stage, digits, tmp_path):
    AutoModelForImageClassification.from_config(AutoConfig.for_model(kind, **shape)).save_pretrained(tmp_path / "base")
    config = tmp_path / "base/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_labels": 2}))  # as older files have it
    recipe = {"model": {"name": tmp_path / "base", "image_size": 64}, "data": {"train": digits, "eval": 4}}
    settings = {"train": {"max_steps": 2, "batch_size": 4}, "plan": {"zero_stage": stage, "checkpointing": True}}
    trainer.fit(HERE | recipe | settings | {"output": tmp_path / "run"})
    model, report = AutoModelForImageClassification.from_pretrained(tmp_path / "run/model", output_loading_info=True)
    assert not any(report.values())
    assert (model(torch.zeros(1, 3, 64, 64)).logits.shape, model.config.id2label[0]) == ((1, 10), "eight")


def test_a_head_of_the_same_size_is_kept_only_for_the_same_classes(digits, tmp_path):
    for names, kept in ((sorted(NAMES), True), (NAMES, True), (list("abcdefghij"), False)):
        config = AutoConfig.for_model("resnet", hidden_sizes=[8], depths=[1], id2label=dict(enumerate(names)))
        base = AutoModelForImageClassification.from_config(config)
        base.save_pretrained(tmp_path / names[0])
        model = ImageClassification({"name": str(tmp_path / names[0])}, {"train": str(digits)}).build_model()
        assert torch.equal(model.classifier[1].weight, base.classifier[1].weight[np.argsort(names)]) == kept
        torch.testing.assert_close(model.resnet.state_dict(), base.resnet.state_dict())


def test_photos_as_people_have_them(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    upright = Image.new("RGB", (80, 60), "white")
    upright.paste("black", (0, 0, 80, 30))
    upright.convert("L").resize((33, 50)).save(tmp_path / "a/grey.PNG")
    upright.convert("CMYK").save(tmp_path / "a/print.JPG")
    Image.fromarray(np.asarray(upright.convert("L")).astype(np.uint16) * 256 + 255).save(tmp_path / "a/deep.png")
    clear = Image.new("RGBA", (80, 60), (0, 0, 0, 0))
    clear.paste((0, 0, 0, 255), (0, 0, 80, 30))
    clear.save(tmp_path / "b/clear.png")
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    upright.rotate(90, expand=True).save(tmp_path / "b/phone.jpeg", exif=exif)
    for stray in (".DS_Store", "a/.DS_Store", "b/._phone.jpeg", "b/Thumbs.db"):
        (tmp_path / stray).write_text("stray")

    rows = task_on(tmp_path).dataset("train")
    assert [rows[index][1] for index in range(len(rows))] == [0, 0, 0, 1, 1]
    for pixels in (np.asarray(rows[index][0]) for index in range(5)):
        assert pixels.shape == (16, 16, 3) and pixels[:6].max() < 20 and pixels[10:].min() > 235

    (tmp_path / "b/phone.jpeg").write_bytes((tmp_path / "b/phone.jpeg").read_bytes()[:-40])
    with pytest.raises(trainer.BadInput, match=r"phone\.jpeg is a broken image"):
        task_on(tmp_path).dataset("train")
    (tmp_path / "a/text.png").write_text("text")
    with pytest.raises(trainer.BadInput, match=r"text\.png is a broken image"):
        task_on(tmp_path).dataset("train")


def save_classes(folder, places, image=None, suffix="png"):
    for shade, place in enumerate(places):
        (folder / place).mkdir(parents=True, exist_ok=True)
        (image or Image.new("L", (9, 9), shade)).save(folder / place / f"{shade}.{suffix}")


@pytest.mark.parametrize(
    ("kind", "top", "suffix", "shade"),
    [("f4", 0.6, "tif", 153), ("u2", 40_000, "tif", 156), ("u2", 40_000, "pgm", 156), ("u2", 0, "png", 0)]
    + [(kind, top, "tif", None) for kind, top in (("f4", 200), ("f4", -1), ("f4", np.nan), ("i4", 200), ("u2", 200))],
)
def test_an_images_range_follows_from_its_type_or_it_is_refused(kind, top, suffix, shade, tmp_path):
    save_classes(tmp_path, "ab", Image.fromarray(np.full((9, 9), top, kind)), suffix)
    if shade is None:
        with pytest.raises(trainer.BadInput, match=r"0\.tif holds .* which value is white"):
            task_on(tmp_path).dataset("train")
    else:
        assert task_on(tmp_path).dataset("train")[0][0].getextrema() == ((shade, shade),) * 3


@pytest.mark.parametrize(
    ("places", "classes"),
    [
        (["Training/a", "Training/b", "Training/c", "Testing/a", "Testing/b", "unlabelled"], None),
        (["train/a", "train/b"], None),
        (["Training/a", "Training/b", "Testing"], None),
        (["train_set/train_set/a", "train_set/train_set/b", "test_set/test_set/a", "test_set/test_set/b"], None),
        (["train", "test"], None),
        (["train", "bus"], ["bus", "train"]),
        (["cat/images", "dog/images"], ["cat", "dog"]),
        (["cat/manx", "cat/tabby", "dog/pug", "dog/husky"], ["cat", "dog"]),
    ],
)
def test_a_level_of_splits_is_not_taken_for_classes(places, classes, tmp_path):
    save_classes(tmp_path, places)
    if classes is None:
        with pytest.raises(trainer.BadInput, match=r"holds splits .* such as .*/[Tt]rain"):
            task_on(tmp_path).dataset("train")
    else:
        assert task_on(tmp_path).dataset("train").classes == classes


@pytest.mark.parametrize(
    ("labels", "classes"),
    [(["up", "None", "up"], ["None", "up"]), ([10, 2, 10], ["2", "10"]), (["07", "7", "07"], ["7", "07"])],
)
def test_labels_may_stand_in_a_metadata_file(labels, classes, tmp_path):
    save_classes(tmp_path, ["train"] * 3)
    lines = [f"{number}.png,{label}" for number, label in enumerate(labels)]
    (tmp_path / "train/metadata.csv").write_text("\n".join(["file_name,label", *lines]))
    for source in ({"path": str(tmp_path), "split": "train"}, str(tmp_path), str(tmp_path / "train")):
        rows = ImageClassification({"size": "tiny"}, {"train": source}).dataset("train")
        assert rows.classes == classes
        assert [(image.getpixel((0, 0))[0], label) for image, label in rows] == [(0, 1), (1, 0), (2, 1)]


def test_a_folder_that_is_evaluated_on_is_left_out_of_the_one_that_is_trained_on(tmp_path):
    save_classes(tmp_path, ["a", "b", "held/a"])
    task = task_on(tmp_path, eval=str(tmp_path / "held"))
    assert (task.dataset("train").classes, len(task.dataset("train")), len(task.dataset("eval"))) == (["a", "b"], 2, 1)


def test_a_run_keeps_its_class_names_when_a_folder_is_renamed(tmp_path, capsys):
    save_classes(tmp_path / "photos", ["ant", "bee"])
    recipe = HERE | {"model": {"size": "tiny", "image_size": 8}, "data": {"train": tmp_path / "photos"}}
    recipe |= {"train": {"max_steps": 1, "batch_size": 2}, "output": tmp_path / "run"}
    trainer.fit(recipe)
    (tmp_path / "photos/ant").rename(tmp_path / "photos/wasp")
    export.main([str(tmp_path / "run"), str(tmp_path / "out"), "--step", "1"])
    assert CNNTransformer.from_pretrained(tmp_path / "out").id2label == {0: "ant", 1: "bee"}
    with pytest.raises(trainer.BadInput, match="other rows"):
        trainer.fit(recipe, overrides=["train.max_steps=2"])

    record = tmp_path / "run/run.json"
    record.write_text(record.read_text() + " " * 100_000)  # as long as thousands of class names make it
    assert predicted(tmp_path / "run", tmp_path / "photos/bee/1.png", capsys).split()[-2] in ("ant", "bee")


def test_a_run_of_an_earlier_release_goes_on_cropping_to_an_oblong(tmp_path):
    banded = Image.new("L", (8, 8), 255)
    banded.paste(0, (0, 1, 8, 7))  # a crop to 2 x 8 is all black
    save_classes(tmp_path / "photos", "ab", banded)
    recipe = HERE | {"model": {"size": "tiny", "image_size": [2, 8]}, "output": tmp_path / "run"}
    recipe |= {"data": dict.fromkeys(("train", "eval"), tmp_path / "photos"), "train": {"max_steps": 1}}
    trainer.fit(recipe)
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["notes"]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    loss = trainer.fit(recipe, overrides=["train.max_steps=2"]).metrics["eval/loss"]
    mean, std = map(torch.tensor, IMAGENET.values())
    logits = CNNTransformer.from_pretrained(tmp_path / "run/model")((-mean / std).view(1, 3, 1, 1).expand(1, 3, 2, 8))
    assert loss == pytest.approx(-logits.log_softmax(1).mean().item(), abs=1e-6)


def test_the_plan_allows_for_decoding_the_largest_image(tmp_path):
    save_classes(tmp_path / "photos", "ab")
    Image.new("L", (6000, 4000)).save(tmp_path / "photos/a/large.png")
    plan = trainer.plan(HERE | {"model": {"size": "tiny", "image_size": 8}, "data": {"train": tmp_path / "photos"}})
    decoded = 6000 * 4000 * (1 + 4) / 2**30  # grey, and in pillow's RGB of four bytes
    assert decoded < plan.host.parts["data"] < 4 * decoded  # which leaves no room for a copy in each worker


IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
HALVES = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}
PROCESSORS = {
    "ConvNext": {"size": 32, "crop_pct": 0.875},
    "ViT": {"size": 32},
    "Bit": {"size": {"shortest_edge": 40}, "crop_size": 32},
    "MobileViT": {"size": 36, "crop_size": 32},
    "EfficientNet": {"size": 32, "include_top": True, "rescale_offset": True, "rescale_factor": 1 / 127.5},
    None: {},
}


@pytest.mark.parametrize("side", [32, 24, [24, 40]], ids=str)
@pytest.mark.parametrize("kind", [*PROCESSORS, "ours"])
def test_evaluation_predict_and_the_exported_processor_give_the_same_pixels(kind, side, tmp_path, capsys):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (150, 211, 3), np.uint8))
    save_classes(tmp_path / "photos", "ab", noise, "jpg")
    base, out, file = tmp_path / "base", tmp_path / "out", tmp_path / "photos/a/0.jpg"
    config = AutoConfig.for_model("resnet", embedding_size=4, hidden_sizes=[4], depths=[1])
    AutoModelForImageClassification.from_config(config).save_pretrained(base)
    if PROCESSORS.get(kind):
        settings = PROCESSORS[kind] | HALVES | {"image_processor_type": f"{kind}ImageProcessor"}
        (base / "preprocessor_config.json").write_text(json.dumps(settings))
    keys = ({"size": "tiny"} if kind == "ours" else {"name": str(base)}) | {"image_size": side}
    task = ImageClassification(keys, dict.fromkeys(("train", "eval"), str(tmp_path / "photos")))
    model, seen, batch = task.build_model().eval(), [], task.collate([task.dataset("eval")[0]])
    model.register_forward_pre_hook(lambda _, args, named: seen.extend([*args, *named.values()]), with_kwargs=True)
    chance = task.loss(model, batch)["loss"].neg().exp().item()
    out.mkdir()
    task.export_model(model, model.state_dict(), out)

    assert batch[0].dtype == torch.uint8 and list(seen[0].shape[2:]) == np.broadcast_to(side, 2).tolist()
    assert predicted(out, file, capsys) == f"{file}: {'ab'[chance < 0.5]} ({max(chance, 1 - chance):.1%})\n"
    for folder in [out, base] if side == 32 and PROCESSORS.get(kind) else [out]:
        made = AutoImageProcessor.from_pretrained(folder, backend="pil")(Image.open(file), return_tensors="pt")
        torch.testing.assert_close(seen[0], made["pixel_values"])
    assert bool(task.plan_warnings()) == ((kind, side) == ("ConvNext", [24, 40]))

    if (kind, side) in [("EfficientNet", 32), ("ours", [24, 40])]:  # a run of an earlier release goes on as it began
        task.recall({})
        task.recall(task.notes())
        task.export_model(model, model.state_dict(), out)
        batch = task.collate([task.dataset("eval")[0]])
        chance = task.loss(model, batch)["loss"].neg().exp().item()
        cropped = np.asarray(ImageOps.fit(Image.open(file), batch[0].shape[:1:-1], Image.Resampling.BILINEAR)) / 255
        mean, std = (HALVES if kind != "ours" else IMAGENET).values()
        assert np.abs(seen[-1][0].permute(1, 2, 0).numpy() - (cropped - mean) / std).mean() < 0.1
        assert predicted(out, file, capsys) == f"{file}: {'ab'[chance < 0.5]} ({max(chance, 1 - chance):.1%})\n"


@pytest.mark.parametrize("method", ["collate", "loss"])
def test_a_subclass_sees_normalised_images(method):
    subclass = type("Own", (ImageClassification,), {method: lambda *args: getattr(ImageClassification, method)(*args)})
    images, _ = subclass({"size": "tiny"}, {"train": "synthetic"}).collate([(Image.new("RGB", (1, 1), "red"), 0)])
    assert images.flatten().tolist() == pytest.approx([0.515 / 0.229, -0.456 / 0.224, -0.406 / 0.225])


def test_evaluation_folders_keep_the_training_labels(digits, tmp_path):
    (tmp_path / "two").symlink_to(digits / "two")
    assert task_on(digits, eval=str(tmp_path)).dataset("eval")[0][1] == sorted(NAMES).index("two")


def test_a_data_set_is_read_by_its_features(tmp_path):
    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["cat", "dog"]))
    table = datasets.Dataset.from_dict({"img": [Image.new("L", (9, 9), 7)] * 2, "kind": [1, 0]}, features)
    table.to_parquet(tmp_path / "train.parquet"), table.select([0]).to_parquet(tmp_path / "test.parquet")
    source = {"path": str(tmp_path), "name": "default"}
    held = ImageClassification({"size": "tiny"}, {"train": source, "eval": source}).dataset("eval")
    assert (len(held), held.classes, held[0][1], held[0][0].getpixel((0, 0))) == (1, ["cat", "dog"], 1, (7, 7, 7))


@pytest.mark.needs("tasks/causal_lm")
def test_the_speed_benchmark_has_the_losses_of_its_plain_loop(tmp_path):
    from benchmarks import peers, speed  # speed imports the language task, which a fork may delete

    recipe, *overrides = speed.IMAGES
    small = ["model.size=tiny", "model.image_size=16", "train.max_steps=3", "hardware.card=cpu", "wandb.mode=disabled"]
    trainer.fit(recipe, overrides=[*overrides, *speed.SAME, *small, f"output={tmp_path}"])
    expected = peers.plain_torch("tiny", image_size=16, batch_size=8, steps=3, micro_batch=8)["losses"]
    assert [line["train/loss"] for line in metrics(tmp_path)] == pytest.approx(expected, rel=1e-5)


def test_a_subclass_may_edit_the_model_and_pick_the_rows_of_a_data_set(tmp_path):
    class Probe(ImageClassification):
        def build_model(self):
            model = super().build_model().requires_grad_(False)
            model.head.requires_grad_(True)
            return model

        def dataset(self, split):
            return list(super().dataset(split))[:3]

    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["cat", "dog", "fox"]))
    table = datasets.Dataset.from_dict({"img": [Image.new("L", (9, 9), 7)] * 4, "kind": [1, 0, 2, 0]}, features)
    table.to_parquet(tmp_path / "pets/train.parquet")

    def fit(output, **data):
        task = Probe(
            {"size": "tiny", "image_size": 8}, {"train": {"path": str(tmp_path / "pets"), "split": "train"}} | data
        )
        return trainer.fit(HERE | {"task": None, "output": tmp_path / output}, task)

    assert fit("run").metrics["train/rows"] == 3
    with pytest.raises(trainer.BadInput, match=r"Set data\.classes"):
        fit("too few", classes=2)


def test_a_data_set_gives_the_config_the_slice_and_the_columns_that_are_named(tmp_path, capsys):
    kinds = {"coarse": datasets.ClassLabel(names=["a", "b"]), "fine": datasets.ClassLabel(names=["x", "y", "z"])}
    rows = {"img": [Image.new("L", (9, 9), n) for n in range(4)], "coarse": [0, 0, 1, 1], "fine": [2, 0, 1, 2]}
    table = datasets.Dataset.from_dict(rows, datasets.Features(img=datasets.Image(), **kinds))
    table.to_parquet(tmp_path / "pets.parquet")
    configs = [{"config_name": name, "data_files": "pets.parquet"} for name in ("cats", "dogs")]
    (tmp_path / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")

    def read(**keys):
        source = {"path": str(tmp_path), "name": "dogs", "split": "train[1:]"} | keys
        images = ImageClassification({"size": "tiny"}, {"train": source}).dataset("train")
        return [(image.getpixel((0, 0))[0], images.classes[label]) for image, label in images]

    assert read(columns={"label": "fine"}) == [(1, "x"), (2, "y"), (3, "z")] and "used" not in capsys.readouterr().err
    assert read() == [(1, "a"), (2, "b"), (3, "b")] and "only coarse is used" in capsys.readouterr().err
    with pytest.raises(trainer.BadInput, match="no label column named img"):
        read(columns={"label": "img"})


def test_a_row_with_no_label_is_refused(tmp_path):
    features = datasets.Features(img=datasets.Image(), kind=datasets.ClassLabel(names=["cat", "dog"]))
    table = datasets.Dataset.from_dict({"img": [Image.new("L", (9, 9))] * 3, "kind": [0, 1, -1]}, features)
    table.to_parquet(tmp_path / "train.parquet")
    with pytest.raises(trainer.BadInput, match="some with no kind"):
        ImageClassification({"size": "tiny"}, {"train": {"path": str(tmp_path), "split": "train"}}).dataset("train")


def test_weighted_folders_share_their_classes_and_never_repeat_an_image_that_is_held_out(tmp_path):
    for shade, place in enumerate(["a/cat"] * 4 + ["a/dog"] * 4 + ["b/bird"] * 4 + ["b/dog"] * 4 + ["c/cat"]):
        (tmp_path / place).mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 9), shade).save(tmp_path / place / f"{shade}.png")
    sources = [str(tmp_path / "a"), {"path": str(tmp_path / "b"), "weight": 3}, str(tmp_path / "c")]
    task = ImageClassification({"size": "tiny"}, {"train": sources, "eval": 5})
    assert task.build_skeleton().head.out_features == 3
    train, held = (
        Counter((image.getpixel((0, 0))[0], rows.classes[label]) for image, label in rows)
        for rows in map(task.dataset, ("train", "eval"))
    )
    every = {(shade, ["cat", "dog", "bird", "dog", "cat"][shade // 4]) for shade in range(17)}
    assert held.total() == 5 and held.keys() <= every
    assert train == {row: 3 if 8 <= row[0] < 16 else 1 for row in every - held.keys()}
    with pytest.raises(trainer.BadInput, match="two classes or more"):
        task_on(tmp_path / "c").dataset("train")
    with pytest.raises(trainer.BadInput, match="alone"):
        ImageClassification({"size": "tiny"}, {"train": [*sources, "synthetic"]})


SHAPE = {"size": "tiny", "channels": [8, 24, 16], "depths": [1, 2, 4], "width": 12, "layers": 3, "heads": 3}


def some_classes(digits, folder, names):
    folder.mkdir()
    for name in names:
        (folder / name).symlink_to(digits / name)
    return str(folder)


def test_a_size_keeps_the_weights_and_losses_of_the_first_release(tmp_path):
    """The figures are those of release 0.1.0."""
    recipe = {"model": {"size": "tiny", "image_size": 16}, "data": {"train": "synthetic", "flip": True}}
    trainer.fit(HERE | recipe | {"train": {"max_steps": 3, "batch_size": 4, "lr": 1e-3}, "output": tmp_path})
    assert [line["train/loss"] for line in metrics(tmp_path)] == pytest.approx([2.570096, 2.309613, 2.049863], abs=1e-5)
    names = {str(label): str(label) for label in range(10)}
    (tmp_path / "model/config.json").write_text(json.dumps({"size": "tiny", "image_size": 16, "id2label": names}))
    loaded = CNNTransformer.from_pretrained(tmp_path / "model").state_dict()
    torch.testing.assert_close(loaded, load_file(tmp_path / "model/model.safetensors"), rtol=0, atol=0)


def test_a_shape_from_the_recipe_trains_is_finetuned_on_other_classes_and_classifies_files(digits, tmp_path, capsys):
    first, second = (some_classes(digits, tmp_path / names[0], names) for names in (NAMES[:3], NAMES[3:5]))
    model = SHAPE | {"image_size": [12, 20], "drop_path": 0.1, "label_smoothing": 0.1}
    train = {"max_steps": 4, "batch_size": 8, "lr": 3e-3}
    trainer.fit(HERE | {"model": model, "data": {"train": first}, "train": train, "output": tmp_path / "a"})
    base = CNNTransformer.from_pretrained(tmp_path / "a/model")
    assert [block.conv.out_channels for block in base.stages] == [8, 24, 24, 16, 16, 16, 16]
    assert [(block.heads, block.mix.in_features) for block in base.encoder] == [(3, 12)] * 3
    assert base.id2label == {0: "one", 1: "two", 2: "zero"}

    with pytest.raises(trainer.BadInput, match=r"A run's model is in .*a/model"):
        ImageClassification({"name": str(tmp_path / "a")}, {"train": second})
    model = {"name": str(tmp_path / "a/model"), "image_size": "auto"}
    torch.testing.assert_close(
        ImageClassification(model, {"train": first}).build_model().state_dict(), base.state_dict()
    )
    with pytest.raises(trainer.BadInput, match=r"which model\.layers would change"):
        ImageClassification(model | {"layers": 2, "heads": 3}, {"train": second})
    task = ImageClassification(SHAPE | model | {"size": None}, {"train": second})  # the first recipe serves again
    start, rows = task.build_model(), task.dataset("train")
    torch.testing.assert_close(start.encoder.state_dict(), base.encoder.state_dict())
    assert start.head.out_features == 2 and task.collate([rows[0]])[0].shape == (1, 3, 12, 20)
    assert "auto" in ImageClassification({"name": model["name"]}, {"train": second}).plan_warnings()[0]

    trainer.fit(HERE | {"model": model, "data": {"train": second}, "train": train, "output": tmp_path / "b"})
    file = min((digits / "four").iterdir())
    image = Image.open(file).convert("RGB").resize((20, 12), Image.Resampling.BILINEAR)
    values = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    logits = CNNTransformer.from_pretrained(tmp_path / "b/model")(torch.tensor(values).float().permute(2, 0, 1)[None])
    chance, label = logits[0].detach().softmax(0).max(0)
    assert f"predict {tmp_path / 'b'} IMAGE.jpg" in capsys.readouterr().out
    assert predicted(tmp_path / "b", file, capsys) == f"{file}: {['four', 'three'][label]} ({chance:.1%})\n"
    with pytest.raises(trainer.BadInput, match=r"absent\.png cannot be read"):
        predicted(tmp_path / "b", "absent.png", capsys)


def test_drop_path_and_label_smoothing_act_in_training_alone():
    settings = {"size": "tiny", "image_size": 8, "layers": 1}
    task = ImageClassification(settings | {"drop_path": 0.25}, {"train": "synthetic"})
    model, images, labels = task.build_model(), torch.randn(1, 3, 8, 8).expand(800, -1, -1, -1), torch.full([800], 3)
    # An image keeps or loses each of the two branches whole, so there are four outcomes.
    logits = model(images)[:, 0].detach()
    counts = {int(((logits - value).abs() < 1e-5).sum()) for value in logits}
    assert len(counts) in (3, 4) and (min(counts) / 800, max(counts) / 800) == pytest.approx((1 / 16, 9 / 16), abs=0.06)

    task = ImageClassification(settings | {"label_smoothing": 0.2}, {"train": "synthetic"})
    log_probs = model.eval()(images[:2]).log_softmax(1)
    torch.testing.assert_close(task.loss(model, (images[:2], labels[:2]))["loss"], -log_probs[:, 3].sum())
    model.encoder[0].drop_path = 0.0
    smoothed = -(0.8 * log_probs[:, 3] + 0.2 * log_probs.mean(1)).sum()
    torch.testing.assert_close(task.loss(model.train(), (images[:2], labels[:2]))["loss"], smoothed)


def test_a_size_that_the_model_cannot_take_is_named_without_its_weights(tmp_path):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
    AutoConfig.for_model("vit", **shape).save_pretrained(tmp_path)
    model, data = {"name": str(tmp_path)}, {"train": "synthetic"}
    with pytest.raises(trainer.BadInput, match=r"model\.image_size: .* 224 pixels.* It takes 32"):
        ImageClassification(model, data)
    task = ImageClassification(model | {"image_size": "auto"}, data)
    assert (task.side, task.lighter_settings()) == (32, [])
    with pytest.raises(trainer.BadInput, match="has no drop path"):
        ImageClassification(model | {"drop_path": 0.1}, data)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"heads": 5}, r"model\.width, 64, should be a multiple of model\.heads, 5"),
        ({"channels": [12]}, "multiple of 8"),
        ({"depths": [1, 2, 3]}, "a number for each"),
        ({"image_size": [8, 8, 3]}, r"\[height, width\]"),
        ({"name": "owner/model"}, r"model\.size and model\.name contradict"),
    ],
)
def test_a_shape_that_cannot_be_built_is_refused(keys, message):
    with pytest.raises(trainer.BadInput, match=message):
        ImageClassification({"size": "tiny"} | keys, {"train": "synthetic"})
