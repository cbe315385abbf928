import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import netkiln
from netkiln.formats import ReadOptions
from netkiln.formats.n2d2 import read_training
from netkiln.formats.training import TrainingRequest
from netkiln.training.schedule import Time, rate_factor

from support import assert_close
from support.lessons import weights_of
from support.n2d2 import COLORS, SMALL_NETWORK, sections, write_color_classes, write_ini

DATABASE = sections(database="Type=DIR_Database | DataPath=photos | Learn=0.5 | Validation=0.25 | RandomPartitioning=0")
TABLE = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 0], [1, 1, 0, 1]]).T[:, :, None, None]


@pytest.fixture
def write(tmp_path):
    """The small network, whose last section is its solvers', on 6 training images."""
    write_color_classes(tmp_path / "photos", count=4, size=(12, 12))
    return lambda *more, network=SMALL_NETWORK: write_ini(tmp_path, DATABASE, network, *more)


def setup_of(path):
    return read_training(TrainingRequest(path, ReadOptions()))


def test_a_run_takes_n2d2s_steps(write, tmp_path):
    solvers = """
        WeightsSolver.Decay=0.1
        WeightsSolver.Clamping=-0.1:
        BiasSolver.LearningRate=0.2
        BiasSolver.Momentum=0.5
        Solvers.IterationSize=2
        Solvers.LearningRatePolicy=StepDecay
        Solvers.LearningRateStepSize=$(2 * [sp]_EpochSize)
        Solvers.LearningRateDecay=0.25
    """
    path = write(solvers, network=SMALL_NETWORK.replace("BatchSize=8", "BatchSize=3"))
    w = {name: torch.tensor(array, requires_grad=True) for name, array in weights_of(setup_of(path).model).items()}
    netkiln.train(path, out=tmp_path / "run", steps=3, threads=1)

    photos = [np.asarray(Image.open(tmp_path / f"photos/{name}/0{index}.png")) for name in COLORS for index in (0, 1)]
    x, labels = torch.tensor(np.stack(photos)).flip(3).permute(0, 3, 1, 2) / 255, torch.tensor([0, 0, 1, 1, 2, 2])
    speeds = dict.fromkeys(w, 0)
    for factor in (1, 1, 0.25):
        hidden = F.conv2d(x, w["conv1.weights"], w["conv1.biases"], stride=2).relu().flatten(1)
        loss = F.cross_entropy(F.linear(hidden, w["fc.weights"], w["fc.biases"]), labels)
        for name, gradient in zip(w, torch.autograd.grad(loss, list(w.values())), strict=True):
            rate, momentum, decay, lowest = (0.05, 0.9, 0.1, -0.1) if "weights" in name else (0.2, 0.5, 0, -math.inf)
            speeds[name] = momentum * speeds[name] - factor * rate * (gradient + decay * w[name].data)
            w[name].data = (w[name].data + speeds[name]).clamp(min=lowest) * (TABLE if name == "conv1.weights" else 1)
    trained = netkiln.load(tmp_path / "run/last.onnx")
    assert trained.card.labels == tuple(COLORS)
    for name, array in weights_of(trained).items():
        assert_close(array, w[name].detach().numpy())


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("None", 1),
        ("StepDecay | LearningRateStepSize=[sp]_EpochSize | LearningRateDecay=0.9", 0.9**13),
        ("ExponentialDecay | LearningRateStepSize=30", math.exp(-0.1 * 2)),
        ("InvTDecay | LearningRateStepSize=30", 1 / (1 + 0.1 * 2)),
        ("PolyDecay | Power=2 | MaxIterations=$([sp]_EpochSize * 54 / 8)", 0.75**2),
        ("CosineDecay | MaxIterations=40", (1 + math.cos(math.pi / 4)) / 2),
        ("CosineDecay | MaxIterations=40 | WarmUpDuration=25", 11 / 25),
    ],
)
def test_the_rate_after_ten_batches_of_eight(write, keys, expected):
    recipe = setup_of(write("Solvers.LearningRatePolicy=" + keys.replace(" | ", "\nSolvers."))).recipe
    now, after = (Time(step, 8 * step, 8 * step / 6, step / (recipe.steps or 99)) for step in (10, 11))
    assert rate_factor(recipe.schedule, now, after) == pytest.approx(expected)


def test_max_iterations_of_zero_is_named_and_lasts_the_run(write):
    setup = setup_of(write("Solvers.LearningRatePolicy=PolyDecay\nSolvers.MaxIterations=$(int(120 / 256))"))
    assert setup.recipe.steps is None and "MaxIterations is 0" in setup.notices[0]


def test_augmentation(write):
    steps = {
        "sp.Transformation-2": "Type=RescaleTransformation | Width=16 | Height=16 | ApplyTo=LearnOnly",
        "sp.OnTheFlyTransformation-1": "Type=SliceExtractionTransformation | Width=12 | Height=12 | RandomOffsetX=1"
        " | RandomOffsetY=1 | ApplyTo=LearnOnly",
        "sp.OnTheFlyTransformation-2": "Type=FlipTransformation | RandomVerticalFlip=1 | ApplyTo=NoTest",
        "sp.OnTheFlyTransformation-3": "Type=DistortionTransformation | Scaling=10 | Rotation=5 | ElasticScaling=9"
        " | ApplyTo=LearnOnly",
    }
    setup = setup_of(write(sections(**steps)))
    expected = {"canvas": (16, 16), "flip_vertical": 0.5, "zoom": (0.9, 1.1), "rotate": 5}
    assert setup.recipe.augment.model_dump(exclude_defaults=True) == expected
    assert "elastic distortion is passed over" in setup.notices[0]


def test_back_propagate_freezes_the_cells_before(write):
    assert setup_of(write(network=SMALL_NETWORK.replace("Type=Fc", "Type=Fc\n    BackPropagate=0"))).recipe.freeze == (
        "conv1",
    )


@pytest.mark.parametrize("key", ["NbChannels", "Solvers.Momentum", "RandomPartitioning", "Width"])
def test_a_misspelt_key_is_an_error_in_any_section(write, key):
    path = write()
    path.write_text(path.read_text().replace(f"\n{key}=", f"\n{key}s="))
    with pytest.raises(netkiln.NetkilnError, match=rf"line \d+: .*\n  Did you mean {key.rpartition('.')[2]}"):
        setup_of(path)
