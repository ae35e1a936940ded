"""Batched augmentation against torchvision, image by image."""

from collections import Counter

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from dispatch import Operations
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from support import CPU, protocol_of, wait_until
from torchvision import transforms
from torchvision.transforms import autoaugment, v2

from cilbench.data import feed as feed_module
from cilbench.data import resident
from cilbench.data.augment import augmented
from cilbench.data.crops import central_crop, random_boxes, training_crop
from cilbench.data.feed import Epoch, Feed, batch_edges, prefetched
from cilbench.data.policies import IDENTITY, auto_augment, rand_augment
from cilbench.data.resident import ResidentImages
from cilbench.data.store import Images


def noise(count, side):
    return torch.from_numpy(np.random.default_rng(0).integers(20, 230, (count, 3, side, side), dtype=np.uint8))


def by_torchvision(image, operation, fill):
    name, amount = operation
    if name in ("Brightness", "Color", "Contrast", "Sharpness"):
        amount -= 1
    amount *= image.shape[-1] if name.startswith("Translate") else 1
    return autoaugment._apply_op(image, name, amount, transforms.InterpolationMode.NEAREST, [float(fill)] * 3)


def assert_within_rounding(actual, expected, levels):
    assert (actual.int() - expected.int()).abs().max() <= levels


@pytest.mark.parametrize("policy", [auto_augment("cifar10"), auto_augment("imagenet"), rand_augment()])
def test_every_operation(policy):
    chosen = np.tile(np.arange(len(policy.operations)), 3)
    images = noise(len(chosen), 32)
    expected = [
        by_torchvision(image, policy.operations[n], policy.fill) for image, n in zip(images, chosen, strict=True)
    ]
    policy.apply(images, chosen[None])
    assert_within_rounding(images, torch.stack(expected), 1)


@pytest.mark.parametrize("name", ["cifar10", "imagenet"])
def test_auto_augment_draws_what_torchvision_draws(name, monkeypatch):
    draws, theirs = 6000, Counter()

    def note(image, operation, amount, **_):
        amount = amount / 32 if operation.startswith("Translate") else amount
        theirs[operation, round(amount + (operation in ("Brightness", "Color", "Contrast", "Sharpness")), 2)] += 1
        return image

    monkeypatch.setattr(autoaugment, "_apply_op", note)
    torch.manual_seed(0)
    transform, image = transforms.AutoAugment(transforms.AutoAugmentPolicy(name)), noise(1, 32)[0]
    for _ in range(draws):
        transform(image)
    policy = auto_augment(name)
    drawn = [policy.operations[n] for n in policy.draw(draws, np.random.default_rng(0)).flat]
    ours = Counter((operation.name, round(operation.amount, 2)) for operation in drawn if operation != IDENTITY)
    assert ours.keys() == theirs.keys()
    assert all(abs(ours[key] - theirs[key]) < 4 * (ours[key] + theirs[key]) ** 0.5 for key in ours)


@pytest.mark.parametrize("augment", ["basic", "strong"])
def test_the_whole_small_recipe(augment):
    images, recipe = noise(200, 32), protocol_of("cifar100_b0_inc10").facts.augmentations[augment]
    actual = augmented(images.clone(), recipe, np.random.default_rng(5))

    rng = np.random.default_rng(5)
    corners, flips, factors = (
        rng.integers(9, size=(2, 200)),
        rng.random(200) < 0.5,
        rng.uniform(192 / 255, 318 / 255, 200),
    )
    policy = auto_augment("cifar10")
    drawn, holes = policy.draw(200, rng), rng.integers(32, size=(2, 200))
    for n, image in enumerate(images):
        image = TF.crop(TF.pad(image, [4]), *corners[:, n], 32, 32)
        image = TF.adjust_brightness(TF.horizontal_flip(image) if flips[n] else image, factors[n])
        if augment == "strong":
            for operation in (policy.operations[number] for number in drawn[:, n]):
                image = v2.AutoAugment()._apply_image_or_video_transform(
                    image, *as_v2(operation), transforms.InterpolationMode.NEAREST, {"others": [128.0] * 3}
                )
            row, column = holes[:, n]
            image[:, max(0, row - 8) : row + 8, max(0, column - 8) : column + 8] = 0
        assert torch.equal(actual[n], image)


def as_v2(operation):
    name, amount = operation
    if name in ("Brightness", "Color", "Contrast", "Sharpness"):
        return name, amount - 1
    return name, amount * 32 if name.startswith("Translate") else amount / 255 if name == "Solarize" else amount


@pytest.mark.parametrize("shape", [(375, 500), (40, 900)])
def test_crop_boxes_are_distributed_like_torchvisions(shape):
    torch.manual_seed(0)
    image = torch.empty(3, *shape)
    theirs = np.array([transforms.RandomResizedCrop.get_params(image, (0.05, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    ours = random_boxes(np.array([shape] * 1500), 0.05, np.random.default_rng(0))
    assert all(ks_2samp(ours[:, part], theirs[:, part], method="asymp").pvalue > 0.001 for part in range(4))
    assert (ours[:, :2] + ours[:, 2:] <= shape).all()


def test_large_crops_match_the_pillow_pipeline():
    pixels = TF.resize(noise(1, 40)[0], [300, 410]).permute(1, 2, 0).numpy()
    image = TF.to_pil_image(pixels)
    expected = TF.resized_crop(image, 10, 20, 280, 150, [224, 224])
    assert_within_rounding(training_crop(pixels, np.array([10, 20, 280, 150]), 224), TF.pil_to_tensor(expected), 1)
    expected = TF.center_crop(TF.resize(image, [256], transforms.InterpolationMode.BICUBIC), [224])
    assert_within_rounding(central_crop(pixels, protocol_of("cub_b0_inc20")), TF.pil_to_tensor(expected), 2)


@given(st.integers(2, 300), st.integers(2, 40))
def test_no_batch_holds_one_image(count, size):
    sizes = np.diff(batch_edges(count, size))
    assert sizes.sum() == count
    assert (sizes[:-1] == size).all()
    assert 2 <= sizes[-1] <= size + 1


@pytest.mark.parametrize("skip", [1, 3, 4, 9])
def test_skipping_batches_leaves_the_rest_unchanged(skip, monkeypatch):
    monkeypatch.setitem(feed_module._CHUNK_PIXELS, "cpu", 3 * 4 * 32 * 32)
    pixels = noise(41, 32).permute(0, 2, 3, 1).numpy()
    images = Images(pixels.flatten(), np.full((41, 2), 32), np.arange(41))
    feed = Feed(images, range(41), protocol_of("cifar100_b0_inc10"), CPU)
    whole, rest = (list(feed.augmented(np.arange(41), 4, [7], skip)) for skip in (0, skip))
    assert torch.cat([batch.labels for batch in whole]).tolist() == list(range(41))
    torch.testing.assert_close(whole[skip:], rest, atol=0, rtol=0)
    expected = TF.normalize(noise(41, 32) / 255, [0.5071, 0.4867, 0.4408], [0.2675, 0.2565, 0.2761])
    torch.testing.assert_close(torch.cat(list(feed.plain(np.arange(41)))), expected)


def test_prefetching_keeps_the_order():
    assert list(prefetched(lambda number: -number, range(4))) == [0, -1, -2, -3]


def test_the_next_epoch_is_loaded_while_this_one_is_trained_on(monkeypatch):
    images = Images(noise(8, 32).permute(0, 2, 3, 1).numpy().flatten(), np.full((8, 2), 32), np.arange(8))
    feed, loaded = Feed(images, range(8), protocol_of("cifar100_b0_inc10"), CPU), []
    epochs = [Epoch(np.roll(np.arange(8), number), [number]) for number in range(3)]
    expected = [batch for epoch in epochs for batch in feed.augmented(epoch.rows, 4, epoch.seed)]
    load = feed._load
    monkeypatch.setattr(feed, "_ahead", prefetched)  # as on a GPU
    monkeypatch.setattr(feed, "_load", lambda rows, rng: loaded.append(rows[0]) or load(rows, rng))
    batches = (batch for _, batch in feed.epochs(epochs, 4))
    first = next(batches)
    wait_until(lambda: loaded == [0, 7], seconds=20)
    torch.testing.assert_close([first, *batches], expected, atol=0, rtol=0)


def mixed_sizes(shapes):
    pixels = [
        np.random.default_rng(0).integers(256, size=3 * height * width, dtype=np.uint8) for height, width in shapes
    ]
    return Images(np.concatenate(pixels), np.array(shapes), np.zeros(len(shapes), dtype=int))


def test_crops_on_the_device_match_torchvisions(device, monkeypatch):
    monkeypatch.setattr(resident, "_WINDOW_PIXELS", 2**21)
    images, rows = (
        mixed_sizes([(375, 500), (9, 9), (700, 90), (30, 1000), (1, 1), (224, 224)]),
        np.array([0, 2, 3, 4, 5] * 3),
    )
    boxes = random_boxes(images.shapes[rows], 0.05, np.random.default_rng(0))
    boxes[:5] = np.pad(images.shapes[rows[:5]], ((0, 0), (2, 0)))  # whole images, up to the pool's last byte
    crops = ResidentImages(images, rows, torch.device(device)).crops(rows, boxes, 224).cpu()
    for crop, row, box in zip(crops, rows, boxes.tolist(), strict=True):
        expected = TF.resized_crop(TF.to_pil_image(images[row]), *box, [224, 224])
        assert_within_rounding(crop, TF.pil_to_tensor(expected), 1)


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 60)), min_size=1, max_size=4), st.integers(1, 30))
def test_crops_on_the_device_match_those_on_the_host(shapes, side):
    images, rows = mixed_sizes(shapes), np.arange(len(shapes))[::-1]
    boxes = random_boxes(images.shapes[rows], 0.05, np.random.default_rng(side))
    expected = [training_crop(images[row], box, side) for row, box in zip(rows, boxes, strict=True)]
    assert_within_rounding(ResidentImages(images, rows, CPU).crops(rows, boxes, side), torch.stack(expected), 1)


def test_a_pool_moves_to_the_device_if_it_fits_and_gives_the_same_batches(device, monkeypatch):
    images, rows = mixed_sizes([(100, 100)] * 6), np.array([3, 1, 0, 2])
    protocol = protocol_of("cub_b0_inc20", augment="basic")
    expected = list(Feed(images, [0], protocol, CPU).augmented(rows, 2, [7]))
    monkeypatch.setattr(feed_module, "room_for_large_images", lambda _: 4 * 30_000)
    cropped, crop = [], feed_module.training_crop
    monkeypatch.setattr(feed_module, "training_crop", lambda *given: cropped.append(1) or crop(*given))
    feed = Feed(images, [0], protocol, torch.device(device))
    for pool, on_the_host in ((np.arange(5), 4), (rows, 0), (rows[:2], 0), (np.array([4, 5]), 4)):
        cropped.clear()
        feed.expect(pool)
        torch.testing.assert_close(list(feed.augmented(rows, 2, [7])), expected, atol=0.02, rtol=0, check_device=False)
        assert len(cropped) == on_the_host


@pytest.mark.parametrize("policy", [auto_augment("imagenet"), rand_augment()])
def test_every_operation_on_the_device(policy, device):
    chosen = np.arange(len(policy.operations))[None]
    expected, images = noise(chosen.size, 32), noise(chosen.size, 32).to(device)
    for batch in (expected, images):
        policy.apply(batch, chosen)
    assert_within_rounding(images.cpu(), expected, 1)
    assert (expected != noise(chosen.size, 32)).flatten(1).any(1).sum() > 0.8 * chosen.size


@pytest.mark.parametrize(("protocol", "shape"), [("cub_b0_inc20", (500, 500)), ("imagenet100_b0_inc10", (375, 500))])
def test_a_chunk_takes_at_most_300_operations(protocol, shape, monkeypatch):
    monkeypatch.setattr(feed_module, "room_for_large_images", lambda _: 10**9)
    feed = Feed(mixed_sizes([shape]), [0], protocol_of(protocol, augment="strong"), torch.device("meta"))
    feed.expect(rows := np.zeros(640, dtype=int))
    for _ in range(2):  # the first fills the tables of levels
        with Operations() as seen:
            assert len(list(feed.augmented(rows, 128, [0]))) == 5
    count = len(seen.kernels)
    assert 100 < count <= 300
