"""Train an NNX MLP-Mixer with stochastic depth, whose rate grows with the block's index."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

BLOCK_COUNT = 12
PATCH_COUNT = 16
WIDTH = 48


class Mlp(nnx.Module):
    def __init__(self, size, rngs):
        self.up = nnx.Linear(size, 2 * size, rngs=rngs)
        self.down = nnx.Linear(2 * size, size, rngs=rngs)

    def __call__(self, x):
        return self.down(nnx.gelu(self.up(x)))


class MixerBlock(nnx.Module):
    def __init__(self, drop_rate, rngs):
        self.token_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.token_mlp = Mlp(PATCH_COUNT, rngs)
        self.channel_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.channel_mlp = Mlp(WIDTH, rngs)
        self.drop_path = nnx.Dropout(drop_rate, broadcast_dims=(1, 2), rngs=rngs)

    def __call__(self, x):
        x = x + self.drop_path(self.token_mlp(self.token_norm(x).mT).mT)
        return x + self.drop_path(self.channel_mlp(self.channel_norm(x)))


class Mixer(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, WIDTH, (4, 4), strides=4, rngs=rngs)
        rates = [0.2 * index / BLOCK_COUNT for index in range(BLOCK_COUNT)]
        self.blocks = nnx.Sequential(*(MixerBlock(rate, rngs) for rate in rates))
        self.head = nnx.Linear(WIDTH, 10, rngs=rngs)

    def __call__(self, images):
        x = self.stem(images).reshape(len(images), PATCH_COUNT, WIDTH)
        return self.head(self.blocks(x).mean(axis=1))


@nnx.jit
def train_step(model, optimizer, images, labels):
    def compute_loss(model):
        logits = model(images)
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))

    loss, gradients = nnx.value_and_grad(compute_loss)(model)
    optimizer.update(model, gradients)
    return loss


generator = np.random.default_rng(0)
images = generator.normal(size=(32, 16, 16, 3)).astype(np.float32)
labels = generator.integers(10, size=32, dtype=np.int32)
model = Mixer(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.sgd(0.003, momentum=0.9), wrt=nnx.Param)
print([train_step(model, optimizer, images, labels).item() for _ in range(3)])
