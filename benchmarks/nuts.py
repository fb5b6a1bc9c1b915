"""NumPyro's NUTS on a linear regression, with no cachekit in it."""

import argparse

import jax
import numpy as np
import numpyro
import timing
from numpyro import distributions, infer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--edited", action="store_true", help="use another prior scale and other data")
parser.add_argument("--toy", action="store_true")
options = parser.parse_args()

# Either edit alone moves the posterior by far more than its sampling error.
prior_scale, slope = (0.05, 0.7) if options.edited else (3.0, 0.3)
random = np.random.default_rng(int(options.edited))
features = random.normal(size=(500, 8)).astype(np.float32)
observed = (slope * features.sum(1) + random.normal(size=500)).astype(np.float32)


def model(features: np.ndarray, observed: np.ndarray) -> None:
    weights = numpyro.sample("weights", distributions.Normal(0, prior_scale).expand([8]))
    noise = numpyro.sample("noise", distributions.HalfNormal(2.5))
    numpyro.sample("y", distributions.Normal(features @ weights, noise), obs=observed)


draws = 100 if options.toy else 500
with timing.time_block() as results:
    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=draws, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(0), features, observed)
    results += [np.asarray(x).mean() for x in mcmc.get_samples().values()]
