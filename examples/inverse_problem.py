"""Posterior sampling: fills in a signal from a few noisy measurements, by steering a stepped run.

The prior is Gaussian, so the true posterior is known and the samples can be checked against it.
"""

import torch

import sdekern as sk

SIZE = 8
NOISE_STD = 0.2
SAMPLES = 4000


def main() -> None:
    positions = torch.arange(SIZE, dtype=torch.float64)
    prior = 0.8 ** (positions[:, None] - positions).abs()
    model = sk.GaussianMixture(torch.zeros(1, SIZE), prior[None]).model(sk.VE())
    measurement = torch.eye(SIZE, dtype=torch.float64)[[1, 6]]
    observed = torch.tensor([1.5, -1.0], dtype=torch.float64)
    noise = NOISE_STD**2 * torch.eye(2)

    run = sk.Sampler(model, 200, "dpmpp_2m_sde").start((SAMPLES, SIZE), seed=0, dtype=torch.float64)
    while not run.done:
        x, sigma = run.x.requires_grad_(), run.level.sigma
        eps = run.predict()
        predicted = run.x0(eps) @ measurement.T
        # Tweedie's formula: σ² times this Jacobian is the covariance of x0 and the measurement.
        rows = [
            torch.autograd.grad(column.sum(), x, retain_graph=True)[0] for column in predicted.T
        ]
        with torch.no_grad():
            covariance = sigma**2 * torch.stack(rows, 2)
            shift = (
                covariance
                @ torch.linalg.solve(measurement @ covariance + noise, observed - predicted)[
                    ..., None
                ]
            )
            run.step(eps - shift[..., 0] / sigma)  # the output that predicts x0 + shift

    gain = prior @ measurement.T @ torch.linalg.inv(measurement @ prior @ measurement.T + noise)
    mean_error = (run.x.mean(0) - gain @ observed).abs().max()
    covariance_error = (run.x.T.cov() - (prior - gain @ measurement @ prior)).abs().max()
    print(f"Largest error of the mean {mean_error:.3f}, of the covariance {covariance_error:.3f}")
    assert mean_error < 0.05 and covariance_error < 0.05


if __name__ == "__main__":
    main()
