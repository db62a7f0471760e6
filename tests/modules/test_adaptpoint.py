import copy
import pickle
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import lightning_pcaug as pcaug
from tests.parts import build_loader, build_shapes, build_trainer


class Shear(nn.Linear):
    def forward(self, points):
        return points + 0.3 * super().forward(points)


class Mean(nn.Linear):
    def forward(self, points):
        return super().forward(points.square().mean(1)).squeeze(1)


def build_small_module():
    networks = pcaug.AdaptPointGenerator(4, 4), pcaug.Discriminator((8, 8), (8, 4))
    return pcaug.AdaptPointModule(
        pcaug.DGCNN(8, widths=[8], embedding=8, head_widths=[]), *networks
    )


def test_a_step_equals_the_three_updates_computed_directly():
    sgd = partial(torch.optim.SGD, lr=0.5)
    module = pcaug.AdaptPointModule(
        *(Mean(3, 4), Shear(3, 3), Mean(3, 1)),
        discriminator_lr=2.0,
        optimizer=sgd,
        generator_optimizer=sgd,
        scheduler=None,
        label_smoothing=0.0,
    )
    networks = [module.classifier, module.generator, module.discriminator]
    classifier, generator, discriminator = references = copy.deepcopy(networks)
    build_trainer().fit(module, build_loader(1))

    def apply_sgd_step(network, loss, rate):
        weights = list(network.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            weight.data -= rate * gradient

    def compute_bce(points, target):
        return F.binary_cross_entropy(discriminator(points).sigmoid(), torch.full((6,), target))

    ((points, labels),) = build_loader(1)
    fake = generator(points)
    before, after = (F.cross_entropy(classifier(x), labels) for x in (points, fake))
    apply_sgd_step(generator, compute_bce(fake, 0.9) + (1 - (after - 3 * before).exp()).abs(), 0.5)
    apply_sgd_step(
        discriminator, (compute_bce(points, 0.9) + compute_bce(fake.detach(), 0.1)) / 2, 2.0
    )
    apply_sgd_step(classifier, F.cross_entropy(classifier(generator(points)), labels), 0.5)
    for network, reference in zip(networks, references, strict=True):
        torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_a_checkpoint_rebuilds_the_module_and_gives_a_frozen_generator(tmp_path):
    module = build_small_module()
    build_trainer().fit(module, build_shapes())
    module.trainer.save_checkpoint(path := tmp_path / "saved.ckpt")
    loaded = pcaug.ClassificationModule.load_from_checkpoint(path)
    assert type(loaded) is pcaug.AdaptPointModule
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
    points = torch.rand(2, 30, 3)
    assert not torch.allclose(pcaug.FrozenGenerator(path)(points), points)
    assert pickle.loads(pickle.dumps(loaded.discriminator))(points).shape == (2,)


def test_the_module_trains_in_bfloat16():
    module = build_small_module()
    before = copy.deepcopy(module)
    build_trainer(precision="bf16-mixed").fit(module, build_shapes())
    for name in "classifier", "generator", "discriminator":
        pairs = zip(*(getattr(m, name).parameters() for m in (module, before)), strict=True)
        assert not all(torch.equal(*pair) for pair in pairs)
