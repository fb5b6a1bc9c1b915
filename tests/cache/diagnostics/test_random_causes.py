"""After seeded edits of a whole program, reverting the reported causes gives a cache hit."""

import linecache
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cachekit

SOURCE = """
def step(w, count):
    hidden = jnp.{activation}(w)
    scale = jax.lax.div(count, {warmup})
    penalty = {weight} * (w * w).sum()
    metrics = [penalty, {metric}]
    return w - hidden * scale, metrics
"""
# For each editable parameter: its values, and the substring that identifies it in an explanation.
CHOICES = {
    "activation": (["tanh", "sin", "cos"], "hidden ="),
    "warmup": ([10, 20, 30], "scale ="),
    "weight": ([0.5, 0.0], "penalty ="),
    "metric": (["", "w.max()"], "metrics ="),
    "length": ([4, 5], "w: f32"),
    "options": ([None, {"xla_cpu_enable_fast_min_max": True}], "xla_cpu_enable_fast_min_max"),
    "donated": ([(), 0], "donated"),
}


def run_and_explain(config, path):
    """Run the program for `config`. Return the explanation of its miss, or `None` for a hit."""
    code = SOURCE.format(**config)
    path.write_text(code)
    linecache.checkcache()
    namespace = {"jax": jax, "jnp": jnp}
    exec(compile(code, str(path), "exec"), namespace)
    options = {"compiler_options": config["options"], "donate_argnums": config["donated"]}
    with cachekit.record() as log:
        jax.jit(namespace["step"], **options)(np.ones(config["length"], "f"), np.int32(1))
    keys = [event.key for event in log._whole if event.kind == "compile"]
    return str(cachekit.Cache().explain(keys[0])[0]) if keys else None


@pytest.mark.parametrize("constants", ["static", "dynamic"])
@pytest.mark.parametrize("seed", range(max(int(os.environ.get("EXAMPLES", "12")) // 6, 1)))
def test_causes_match_the_difference_from_an_earlier_entry(tmp_path, seed, constants):
    rng = random.Random(seed)
    history = [{name: values[0] for name, (values, _) in CHOICES.items()}]
    with cachekit.enable(constants=constants):
        assert "first compile" in run_and_explain(history[0], tmp_path / "0.py")
        for _ in range(11):
            edited_name = rng.choice([*CHOICES])
            config = rng.choice(history) | {edited_name: rng.choice(CHOICES[edited_name][0])}
            explanation = run_and_explain(config, tmp_path / "0.py")
            assert (explanation is None) == (config in history)
            if explanation:
                reported = {name for name, (_, marker) in CHOICES.items() if marker in explanation}
                differences = [
                    {name for name in config if config[name] != earlier[name]}
                    for earlier in history
                ]
                assert reported in differences, explanation
                for unexpected in ("XLA_FLAGS", "cachekit_", "the caller"):
                    assert unexpected not in explanation
                history.append(config)


def test_pmap_functions_and_lambdas_are_distinguished():
    def train(w):
        return jnp.tanh(w)

    def evaluate(w):
        return w.sum()

    with cachekit.enable(), cachekit.record() as log:
        jax.pmap(train)(np.ones((1, 2)))
        jax.pmap(evaluate)(np.ones((1, 2)))
        jax.jit(lambda x: x + 1)(1.0)
        jax.jit(lambda x: x * 2)(1.0)
    reasons = {event.name: event.reason for event in log._whole if event.kind == "compile"}
    assert all("no earlier entry" in reasons[name] for name in ("train", "evaluate", "<lambda>"))


def test_changed_attribute_is_named_in_retrace_reason():
    class Trainer:
        def __init__(self, seed):
            self.seed = seed
            self.rate = 0.1

        def step(self, x):
            return x * self.rate + self.seed

    with cachekit.record() as log:
        cachekit.jit(Trainer(1).step)(1.0)
        cachekit.jit(Trainer(2).step)(1.0)
    reasons = [event.reason for event in log.events if event.kind == "trace"]
    assert reasons[1] == "Trainer.seed changed"


def test_eager_optimizer_update_gets_advice_to_use_jit():
    import optax

    weights = [jnp.ones(size) for size in (31, 32, 33)]
    optimizer = optax.sgd(0.1)
    state = optimizer.init(weights)
    with cachekit.watch() as report:
        optimizer.update(weights, state)
    assert "Wrap the step" in str(report) and "Pad" not in str(report)
