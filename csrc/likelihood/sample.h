// The state of one sample in a likelihood solve: its step size control and its coefficients.
#pragma once

#include <cmath>

#include "adams.h"

namespace sdekern::likelihood {

constexpr double kMaxGrowth = 2;
constexpr double kMaxShrinkage = 0.2;
constexpr double kSafety = 0.85;
constexpr double kMinStepSize = 1e-9;
// Only steps shorter than this use the stiff method, whose error is proportional to span².
// With twice this limit, non-stiff samples used it and lost accuracy.
constexpr double kMaxStiffStepSize = 0.03;
// A stiff sample steps at the edge of stability, where fast changes of step size oscillate.
constexpr double kStiffShrinkage = 0.5;
constexpr double kStiffGrowth = 1.1;
constexpr double kIntegralGain = 0.02;
constexpr double kProportionalGain = 0.1;
// Nats of missed trace in a stiff step, which itself contributes about 2 nats.
constexpr double kStiffTolerance = 0.0006;
// A sample stops being stiff after this many steps that only their error has limited.
constexpr int kStiffExitCalls = 8;
constexpr double kMaxTypicalEps = 2;  // RMS; above it the tolerance is relative

struct Limits {
  double tolerance, max_step_size, max_stiff_calls;
  double end, rounding;
  bool exact_trace;
  double initial_step_size = 0;  // caps the first few steps
};

// The reductions of one call, from the device.
struct CallSums {
  double residual_squared, eps_squared, linear_residual_squared, trace;
};

// The step that a call ended. Its step_size is 0 if it was rejected.
struct StepTaken {
  double step_size, noise_fraction, on_state, stiff;
};

// A call's integrand is offset + on_terms·(v ⊙ Jv), and it covers `width` of u at `position`.
struct Integrand {
  double position, width, offset, on_terms;
};

// The ODE's weights on the state, and on the trace of the network's Jacobian.
struct NextCall {
  double time, on_state, on_trace;
};

// The sums that the trace's launch would produce. Both are 0 unless the call was measured.
struct TraceSums {
  double residual, eps;
};

struct Record {
  StepTaken step;
  Integrand integrand;
  NextCall next_call;
  TraceSums trace_sums;
};

// The fields of a sample that Python reads and writes.
struct Progress {
  double position, target;        // u of the last accepted call, and of the current one
  double next_step_size, next_target;  // chosen for the call after it
  double size, dimensions;        // of the first state: its norm, and those of its space
  double trace;                   // its integral over the calls that were measured
  int64_t calls, stiff_calls;
  bool running, accepted, non_finite, stalled;
};

// These two serve step control on numbers, and the reported error on tensors.
inline double square_root(double value) { return std::sqrt(value); }
inline double clip(double value, double low, double high) { return std::clamp(value, low, high); }

// The largest residual that results from rounding a sum of noise and data of norm `size`.
template <class Values>
Values estimate_eps_rounding(double rounding, Values size, Values eps, Values noise_fraction) {
  return 2 * rounding * (size * square_root(1 / (noise_fraction * noise_fraction) - 1) + eps);
}

// From the part of a residual that no smooth path gives. A long step also overshoots the border.
template <class Values>
Values estimate_missed_trace(Values step_size, Values residual, double elements) {
  const Values reach = clip(step_size, 0, 1.5);
  const Values jump = clip(residual - 0.15 * std::sqrt(elements) * reach * reach, 0, HUGE_VAL);
  return step_size * (0.3 + 4 * step_size) * jump * jump;
}

struct Sample : Progress {
  Adams adams;
  Point point;  // of the current call
  double last_error_ratio, trace_slope, eps_trace;
  Parabola trace_parabola;
  int remaining_stiff_calls;  // unless stiffness is detected again
  bool stiff;                 // whether the current step is stiff

  // Whether its call needs the linear residual.
  bool may_be_stiff() const {
    return running && adams.step_size < kMaxStiffStepSize && adams.slope_count == kHistory;
  }

  // Accepts or rejects the call, and chooses the next. False if the call gave a non-finite value.
  bool accept_step(const CallSums& sums, const Limits& limits) {
    const bool finite = std::isfinite(sums.residual_squared + sums.eps_squared + sums.trace);
    calls += running;
    non_finite |= running && !finite;
    running &= finite;
    accepted = false;
    double step_size = running ? choose_step_size(sums, limits) : 0;
    if (step_size >= kMaxStiffStepSize) remaining_stiff_calls = 0;
    if (limits.initial_step_size > 0)
      step_size = adams.slope_count ? std::min(step_size, limits.initial_step_size)
                                    : limits.initial_step_size;

    const double reached = accepted ? target : position;
    const double remaining = limits.end - reached;
    running &= remaining > kMinStepSize;
    stalled |= running && !(step_size >= kMinStepSize);
    running &= !stalled && stiff_calls < limits.max_stiff_calls;
    // Two equal steps at the end, rather than a long one and a very short one.
    next_step_size = !running                 ? 0
                     : remaining <= step_size ? remaining
                                              : std::min(step_size, remaining / 2);
    next_target = next_step_size < remaining - 1e-12 ? reached + next_step_size : limits.end;
    return finite;
  }

  // Advances to the call at `next`, and writes the coefficients that incorporate the current call.
  // Those of the trace, if requested, end with the two outputs whose sums measure the step's error.
  // So do those of the state, if `summed`.
  Record advance(const Point& next, double* state_coefficients, double* trace_coefficients,
                 bool summed) {
    const Combination residual = adams.get_residual(point);
    const Record record = {
        {accepted * adams.step_size, point.noise_fraction, point.on_state, double(stiff)},
        {target, accepted * (adams.step_size + next_step_size) / 2, point.on_state,
         point.on_output * point.norm},
        {next.time, next.on_state, next.on_output * next.norm},
        {evaluate_on_trace(residual), eps_trace}};
    stiff = remaining_stiff_calls > 0;
    const Update update = adams.advance(accepted, next_step_size, stiff);

    CoefficientWriter state(state_coefficients, point);
    for (int j = 0; j <= kHistory; ++j) state.write_state<0, 1, 2>(update[j], j ? 1 : next.norm);
    if (summed)
      for (const Combination& combination : {residual, kEps})
        state.write_state<0, 1, 2>(combination);
    if (trace_coefficients) {
      CoefficientWriter writer(trace_coefficients, point);
      for (const Combination& combination : update) writer.write_trace(combination);
      for (const Combination& combination : {residual, kEps}) writer.write_trace(combination);
    }
    trace += evaluate_on_trace(update[0]);
    trace_parabola = {evaluate_on_trace(update[1]), evaluate_on_trace(update[2]),
                      evaluate_on_trace(update[3])};
    if (accepted) position = target;
    target = next_target;
    point = next;
    return record;
  }

  // These two write the coefficients that reduce the current call to a CallSums.
  void write_residual_coefficients(double* coefficients) const {
    CoefficientWriter sums(coefficients, point);
    sums.write_state<0>(adams.get_residual(point));
    sums.write_state<0>(kEps);
  }

  void write_linear_coefficients(double* coefficients) const {
    CoefficientWriter linear(coefficients, point);
    linear.write_state<0, 2>(adams.get_linear_residual(point));
    linear.write_state<0, 2>({});
  }

 private:
  static constexpr Combination kEps = {0, 0, 1, {}};

  double evaluate_on_trace(const Combination& combination) const {
    double sum = combination.slope * trace_slope;
    for (int k = 0; k < kHistory; ++k) sum += combination.parabola[k] * trace_parabola[k];
    return sum;
  }

  double choose_step_size(const CallSums& sums, const Limits& limits) {
    const double residual = std::sqrt(sums.residual_squared);
    const double eps = std::sqrt(sums.eps_squared);
    const double linear_residual = std::sqrt(sums.linear_residual_squared);
    const double noise_fraction = point.noise_fraction;
    const double network_trace = sums.trace * point.norm;
    trace_slope = point.on_state * dimensions + point.on_output * network_trace;
    eps_trace = point.eps_on_state * dimensions + point.eps_on_output * network_trace;
    const double noise = estimate_eps_rounding(limits.rounding, size, eps, noise_fraction);
    const double error_ratio = compute_error_ratio(residual, linear_residual, eps, noise, limits);
    accepted = error_ratio <= 2;

    double factor = std::clamp(kSafety * std::pow(error_ratio, -1.0 / (adams.slope_count + 1)),
                               kMaxShrinkage, kMaxGrowth);
    if (stiff) {
      // An oscillation shows in the error's rise long before the error is large.
      const double rise = error_ratio == last_error_ratio ? 1 : error_ratio / last_error_ratio;
      const double smoothed_factor =
          std::pow(2 * error_ratio, -kIntegralGain) * std::pow(rise, -kProportionalGain);
      factor = accepted ? std::clamp(smoothed_factor, 0.8, kStiffGrowth) : kStiffShrinkage;
      ++stiff_calls;
      remaining_stiff_calls -= error_ratio > 0.1;
    }
    // If the slopes oscillate, a parabola predicts the next one no better than a line does.
    if (may_be_stiff() && residual > 3.0 / 8 * linear_residual && residual > noise / 32)
      remaining_stiff_calls = kStiffExitCalls;
    last_error_ratio = error_ratio;
    return std::min(adams.step_size * factor, limits.max_step_size);
  }

  // The step's estimated error divided by its tolerance; docs/mathematics.md gives the reasons.
  double compute_error_ratio(double residual, double linear_residual, double eps, double noise,
                             const Limits& limits) const {
    const double step_size = adams.step_size;
    const double noise_fraction = point.noise_fraction;
    const double tolerance = limits.tolerance;
    const double sqrt_dimensions = std::sqrt(std::max(dimensions, 1.0));
    // A stiff direction, whose eigenvalue is about 2/step_size, magnifies the input's rounding.
    const double jitter = stiff ? noise + noise / (2 * step_size * sqrt_dimensions) : noise;
    // The score of an ordinary sample is √D/σ long, and an outlier's error is relative.
    const double outlier_scale = std::max((eps - noise) / (kMaxTypicalEps * sqrt_dimensions), 1.0);
    // No step is short enough to get below the network's rounding error.
    double floor = step_size * sqrt_dimensions * jitter;
    double error = step_size * (stiff ? linear_residual : residual) * sqrt_dimensions /
                   (outlier_scale + floor / tolerance);

    // Steps that depended on probes would bias the estimate.
    if (limits.exact_trace) {
      const double stiffness = std::max(-eps_trace, 0.0) * noise_fraction;
      const double gained = stiffness * step_size;
      floor = limits.rounding * dimensions * step_size +
              gained * std::sqrt(stiffness) * noise / sqrt_dimensions;
      const double trace_residual = std::fabs(evaluate_on_trace(adams.get_residual(point)));
      error += trace_residual * noise_fraction * step_size / (1 + gained + floor / tolerance);
    }

    const double missed =
        estimate_missed_trace(step_size, (residual - jitter) / outlier_scale, dimensions);
    const double allowed = stiff ? std::min(tolerance, kStiffTolerance) : tolerance;
    const double error_ratio = std::max(error / tolerance, missed / allowed);
    return std::isnan(error_ratio) ? 0 : error_ratio;
  }
};

}  // namespace sdekern::likelihood
