"""Training with the user's own quantizer or estimator, and saving a network that was changed."""

import re
from pathlib import Path

import pytest
import torch
from conftest import ROOT, files_in, photo, tiny_recipe, torchrun
from torch import nn

import vqtok
from vqtok.nn import (
    Cosine,
    EMAUpdate,
    FiniteScalarQuantizer,
    GradientEstimator,
    LossUpdate,
    Rotation,
    VectorQuantizer,
)

FREE = {"codebook_size": None, "latent_dim": None}


class Scaled(GradientEstimator):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.unused = factor, nn.Parameter(torch.ones(1))

    def transform(self, latents, codes):
        return self.factor * latents


class Projecting(VectorQuantizer):
    """Its projection starts as the identity, so only training would show that it is there."""

    def __init__(self):
        super().__init__(32, 4, update=LossUpdate())
        self.projection = nn.Parameter(torch.eye(4))

    @classmethod
    def trained(cls):
        nn.init.normal_((quantizer := cls()).projection)
        return quantizer

    def indices_of(self, latents):
        return super().indices_of(latents @ self.projection)


class Biased(VectorQuantizer):
    """It shuns the codes that it has used."""

    def __init__(self, used):
        super().__init__(32, 4, update=LossUpdate())
        self.register_buffer("used", used)

    def indices_of(self, latents):
        indices = ((latents[..., None, :] - self.codebook).norm(dim=-1) + self.used * 9).argmin(-1)
        self.used[indices.flatten()[0]] += self.training
        return indices


class Noisy(VectorQuantizer):
    def __init__(self, codebook_loss=0.0):
        super().__init__(32, 4, update=EMAUpdate(32))
        self.codebook_loss = codebook_loss

    def forward(self, latents):
        noisy = latents + 0.1 * torch.randn_like(latents) if self.training else latents
        return super().forward(noisy)._replace(codebook_loss=self.codebook_loss)


def manuals_example():
    """The classes that docs/quantizers.md shows."""
    page = (ROOT / "docs" / "quantizers.md").read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    return "\n".join(block.partition("vqtok.train(")[0] for block in blocks if "class " in block)


@pytest.fixture
def own():
    exec(manuals_example(), names := {})
    return lambda: torch.manual_seed(0) and names["MappedCodebook"](32, 4)


def test_the_manuals_quantizer_trains_and_its_model_gives_its_tokens(crops, own):
    quantizer, log = own(), []
    before = quantizer.codes_of(torch.arange(32)).detach()
    vqtok.train(crops, "run", tiny_recipe(steps=100), quantizer=quantizer, on_log=log.append)
    tokenizer, codes = vqtok.load("run"), quantizer.codes_of(torch.arange(32))
    assert tokenizer.codebook.equal(codes) and not codes.equal(before)
    assert log[-1]["psnr"] > log[0]["psnr"] + 5
    assert tokenizer.info.training["custom_parts"] == {"quantizer": "MappedCodebook"}
    latents = torch.randn(100, 4)
    assert tokenizer.network.quantizer.indices_of(latents).equal(quantizer.indices_of(latents))


def test_a_run_resumes_only_with_its_own_parts(cli, crops, own):
    def stop(step, total):
        if step == 12:
            raise KeyboardInterrupt

    recipe = tiny_recipe(steps=20, checkpoint_minutes=1e-9, average=0.9)
    with pytest.raises(KeyboardInterrupt):
        vqtok.train(crops, "run", recipe, quantizer=own(), on_progress=stop)
    assert "the quantizer MappedCodebook" in cli.refuses("train", crops, "--resume", status=2)
    resumed = vqtok.train(crops, "run", recipe, quantizer=own(), resume=True)
    assert resumed.fingerprint == vqtok.train(crops, "whole", recipe, quantizer=own()).fingerprint


def test_ranks_that_initialise_their_quantizers_differently_train_one(crops):
    Path("job.py").write_text(f"""{manuals_example()}
import os
torch.manual_seed(int(os.environ["RANK"]))
quantizer, recipe = MappedCodebook(32, 4), vqtok.Recipe(**{tiny_recipe().given()})
vqtok.train("{crops}", "run", recipe, quantizer=quantizer, distributed=True)
torch.save(quantizer.codes_of(torch.arange(32)), os.environ["RANK"])
""")
    torchrun("job.py")
    assert torch.load("0").equal(torch.load("1"))
    assert torch.load("0").equal(vqtok.load("run").codebook)


def test_random_draws_follow_the_recipes_seed_and_leave_the_hosts_generator_alone(crops):
    def fingerprint(name, hosts_seed, **changes):
        before = torch.manual_seed(hosts_seed).get_state()
        result = vqtok.train(crops, name, tiny_recipe(**changes), quantizer=Noisy())
        assert torch.get_rng_state().equal(before)
        return result.fingerprint

    assert fingerprint("a", 1) == fingerprint("b", 2) != fingerprint("c", 1, seed=1)


def test_what_only_training_shows_stops_the_run_at_its_first_validation(crops):
    steps, quantizer = [], Biased(torch.zeros(32, dtype=torch.int64))
    with pytest.raises(vqtok.UsageError, match="could not be saved"):
        vqtok.train(
            crops,
            "run",
            tiny_recipe(steps=250),
            quantizer=quantizer,
            on_progress=lambda *call: steps.append(call),
        )
    assert len(steps) < 25


@pytest.mark.parametrize(("factor", "count"), [(0, 1), (1, 0)])
def test_a_part_that_passes_no_gradient_is_warned_of(crops, caplog, factor, count):
    vqtok.train(crops, "run", tiny_recipe(), estimator=Scaled(factor))
    assert caplog.text.count("No gradient passes") == count


def test_an_estimator_decides_the_gradient(crops):
    def fingerprint(name, recipe=None, **parts):
        return vqtok.train(crops, name, recipe or tiny_recipe(), **parts).fingerprint

    assert fingerprint("a", estimator=Scaled(1)) == fingerprint("b")
    exec(manuals_example(), names := {})
    assert fingerprint("c", estimator=names["Damped"]()) != vqtok.load("b").fingerprint
    assert fingerprint("d", estimator=Rotation()) == fingerprint(
        "e", tiny_recipe(gradient="rotation")
    )


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: FiniteScalarQuantizer([3, 4]), {"levels": (3, 4), "codebook_size": 12}),
        (lambda: VectorQuantizer(9, 3, update=EMAUpdate(9), lookup=Cosine()), {"lookup": "cosine"}),
    ],
)
def test_the_quantizer_decides_the_models_config(crops, make, settings):
    vqtok.train(crops, "run", tiny_recipe(**FREE), quantizer=make())
    assert settings.items() <= vqtok.load("run").info.config.model_dump().items()


@pytest.mark.parametrize(
    ("changes", "parts", "cause"),
    [
        ({}, {"quantizer": Projecting()}, "could not be saved as a model"),
        ({}, {"quantizer": nn.Linear(4, 4)}, "is not a vqtok.nn.Quantizer"),
        ({}, {"quantizer": vqtok.nn.Quantizer()}, "It needs size"),
        ({}, {"estimator": Scaled}, "Pass an instance"),
        ({}, {"quantizer": FiniteScalarQuantizer([3, 4])}, "contradicts your quantizer"),
        (FREE | {"gamma": 1.0}, {"quantizer": FiniteScalarQuantizer([3, 4])}, "has no meaning"),
        ({"gradient": "rotation"}, {"estimator": Scaled(1)}, "Leave it out"),
        ({}, {"quantizer": Biased(torch.zeros(32))}, "could not be saved as a model"),
        ({"quantizer": "lfq"}, {"estimator": Scaled(1)}, "take no estimator"),
        ({}, {"quantizer": Noisy(torch.zeros(2))}, "not single numbers"),
        (FREE, {"quantizer": Noisy(), "start_from": "f4-v1"}, "Noisy: has codebook_size = 32"),
        ({"quantizer": "custom"}, {}, "needs its module"),
    ],
)
def test_what_cannot_work_is_refused_before_training(crops, changes, parts, cause):
    with pytest.raises(vqtok.UsageError, match=cause):
        vqtok.train(crops, "run", tiny_recipe(**changes), **parts)
    assert not files_in(".")


@pytest.mark.parametrize(
    ("part", "make"),
    [
        ("quantizer", lambda: FiniteScalarQuantizer([2, 2, 2, 4])),
        ("quantizer", lambda: VectorQuantizer(64, 4, update=LossUpdate())),
        ("quantizer", Projecting.trained),
        ("decoder", lambda: nn.Linear(4, 3)),
    ],
)
def test_a_network_that_would_not_load_as_it_is_is_not_saved(tiny_run, part, make):
    tokenizer = vqtok.load(tiny_run)
    setattr(tokenizer.network, part, make())
    with pytest.raises(vqtok.UsageError, match="be saved as a model"):
        tokenizer.save("m.safetensors")
    assert not files_in(".")


def test_a_swapped_quantizer_that_a_codebook_can_stand_for_is_saved(tiny_run, own):
    tokenizer = vqtok.load(tiny_run)
    for quantizer in (own(), VectorQuantizer(32, 4, update=LossUpdate(), lookup=Cosine())):
        tokenizer.network.quantizer = quantizer
        tokenizer.save("m.safetensors", force=True)
        saved, live = (one.encode(photo()) for one in (vqtok.load("m.safetensors"), tokenizer))
        assert saved.info == live.info and (saved.grid == live.grid).all()
