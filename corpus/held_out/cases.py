"""The held-out cases. They test whether the heuristics generalize, so do not tune on them."""

from pathlib import Path

from case import SQUARE_TO_ABS, Case, Kind

PROGRAMS = Path(__file__).resolve().parent / "programs"

CASES = [
    Case(
        "resnet",
        Kind.MODEL,
        PROGRAMS / "resnet_classifier.py",
        "label smoothing",
        ("jax.nn.one_hot(labels, 10)", "optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)"),
        "train_step(*state, images, labels)",
    ),
    Case(
        "graph-network",
        Kind.MODEL,
        PROGRAMS / "graph_network.py",
        "the loss's form",
        SQUARE_TO_ABS,
        "train_step(params, optimizer_state, graph, targets)",
    ),
    Case(
        "mixer",
        Kind.MODEL,
        PROGRAMS / "mlp_mixer.py",
        "a new term in the loss",
        ("(logits, labels))", "(logits, labels)) + 0.01 * jnp.mean(logits**2)"),
        "train_step(model, optimizer, images, labels)",
    ),
    Case(
        "coupling-flow",
        Kind.MODEL,
        PROGRAMS / "coupling_flow.py",
        "a new term in the loss",
        ("-log_densities.mean()", "-log_densities.mean() + 0.01 * log_densities.var()"),
        "train_step(flow, optimizer_state, samples)",
    ),
    Case(
        "recurrent",
        Kind.UNROLLED,
        PROGRAMS / "recurrent_forecast.py",
        "the loss's form",
        SQUARE_TO_ABS,
        "train_step(model, optimizer_state, signals)",
    ),
    Case(
        "runge-kutta",
        Kind.UNROLLED,
        PROGRAMS / "runge_kutta_ensemble.py",
        "the observable's form",
        SQUARE_TO_ABS,
        "measure_spread(states)",
    ),
    Case(
        "leapfrog",
        Kind.UNROLLED,
        PROGRAMS / "leapfrog_orbits.py",
        "the loss's form",
        SQUARE_TO_ABS,
        "update(velocities)",
    ),
    Case(
        "meta-learning",
        Kind.UNROLLED,
        PROGRAMS / "meta_learning.py",
        "the score's form",
        SQUARE_TO_ABS,
        "evaluate(params, x, y)",
    ),
    Case(
        "projection-flow",
        Kind.SIMULATOR,
        PROGRAMS / "projection_flow.py",
        "the observable's form",
        SQUARE_TO_ABS,
        "simulate(fields)",
    ),
    Case(
        "replay-buffer",
        Kind.SIMULATOR,
        PROGRAMS / "replay_buffer.py",
        "the loss's form",
        SQUARE_TO_ABS,
        "(carry := train_step(carry)[0])",
    ),
]
