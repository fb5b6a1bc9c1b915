"""Train a small Linen ResNet with batch normalization."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax


class ResidualBlock(nn.Module):
    features: int
    stride: int = 1

    @nn.compact
    def __call__(self, x, train):
        y = nn.Conv(self.features, (3, 3), self.stride, use_bias=False)(x)
        y = nn.relu(nn.BatchNorm(use_running_average=not train)(y))
        y = nn.Conv(self.features, (3, 3), use_bias=False)(y)
        y = nn.BatchNorm(use_running_average=not train)(y)
        if x.shape != y.shape:
            x = nn.Conv(self.features, (1, 1), self.stride, use_bias=False)(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(16, (3, 3))(images)
        for stage, features in enumerate((16, 32)):
            for index in range(5):
                x = ResidualBlock(features, 2 if stage and not index else 1)(x, train)
        return nn.Dense(10)(x.mean(axis=(1, 2)))


@jax.jit
def train_step(params, batch_stats, optimizer_state, images, labels):
    def compute_loss(params):
        variables = {"params": params, "batch_stats": batch_stats}
        logits, mutated = model.apply(variables, images, train=True, mutable=["batch_stats"])
        targets = jax.nn.one_hot(labels, 10)
        return jnp.mean(optax.softmax_cross_entropy(logits, targets)), mutated["batch_stats"]

    (loss, new_stats), gradients = jax.value_and_grad(compute_loss, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return optax.apply_updates(params, updates), new_stats, optimizer_state, loss


generator = np.random.default_rng(0)
images = generator.normal(size=(16, 16, 16, 3)).astype(np.float32)
labels = generator.integers(10, size=16, dtype=np.int32)
model = ResNet()
variables = model.init(jax.random.key(0), images, train=False)
optimizer = optax.sgd(0.003, momentum=0.9)
state = variables["params"], variables["batch_stats"], optimizer.init(variables["params"])
history = []
for _ in range(3):
    *state, loss = train_step(*state, images, labels)
    history.append(loss.item())
print(history)
