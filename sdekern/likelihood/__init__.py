"""Log-likelihoods through the probability-flow ODE."""

from .estimator import Likelihood
from .functions import LikelihoodSettings, log_likelihood, sample_with_log_prob
from .images import BitsPerDim, bits_per_dim
from .results import LikelihoodResult, SampleResult
