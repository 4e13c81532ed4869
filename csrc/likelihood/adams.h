// Adams' method with one network call a step, for one sample. This runs on the host and only
// writes coefficients; docs/mathematics.md describes the method.
//
// A quantity is four tensors: its predicted value at the next call, and the parabola through the
// last three slopes, as Taylor coefficients about that call. The call gives the parabola's
// residual. The correction, the next parabola and the step's error are multiples of that residual.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>

#include "../shared/launch.h"

namespace sdekern::likelihood {

constexpr int kHistory = 3;  // with 4 slopes, one call a step is too close to unstable to gain
// Predicting with this mean of the past slopes costs two orders. In return the method is stable for
// step_size·|eigenvalue| up to 2.35, where extrapolating them allows 0.3.
constexpr double kStiffPredictor[kHistory] = {0.7125, 0.125, 0.1625};

using Parabola = std::array<double, kHistory>;

// The ODE at one call, as in sdekern/likelihood/control.py.
struct Point {
  double time, norm, on_state, on_output, noise_fraction, eps_on_state, eps_on_output;
};

// A weighted sum of the new slope, the predicted value, ε and the stored parabola.
struct Combination {
  double slope, value, eps;
  Parabola parabola;
};

// The weights of a quantity's four tensors after a call.
using Update = std::array<Combination, 1 + kHistory>;

struct Adams {
  double step_size;             // of the step that ends at the next call
  double nodes[kHistory];  // of the slopes, newest first, from that call
  int slope_count;
  Parabola predictor;  // the weights that carried the corrected value over `step_size`
  double corrector;    // the weight of the residual in the corrected value

  // The corrected value minus the extrapolated one, over the step_size and in units of ε.
  Combination get_residual(const Point& point) const {
    const double weight = step_size > 0 ? corrector / (step_size * point.noise_fraction) : 0;
    return {weight, 0, 0, {-weight, 0, 0}};
  }

  // The new slope minus the line through the last two, in units of ε.
  Combination get_linear_residual(const Point& point) const {
    const double weight = step_size > 0 && slope_count > 1 ? 1 / point.noise_fraction : 0;
    return {weight, 0, 0, {-weight, 0, weight * nodes[0] * nodes[1]}};
  }

  // Incorporates or discards the call, and predicts `next_step_size` beyond the last accepted one.
  Update advance(bool accepted, double next_step_size, bool stiff) {
    Combination value = {0, 1, 0, {-predictor[0], -predictor[1], -predictor[2]}};
    Parabola increment = {};  // what the residual adds to the parabola
    double shift = next_step_size - step_size;
    if (accepted) {
      const Parabola integrals = integrate_monomials(step_size);
      for (int k = 0; k < kHistory; ++k) value.parabola[k] += integrals[k];
      value.slope = corrector;
      value.parabola[0] -= corrector;
      const double first = slope_count > 0 ? -1 / nodes[0] : 0;
      const double second = slope_count > 1 ? -1 / nodes[1] : 0;
      increment = {1, first + second, first * second};
      nodes[2] = nodes[1];
      nodes[1] = nodes[0];
      nodes[0] = 0;
      slope_count = std::min(slope_count + 1, kHistory);
      shift = next_step_size;
    }
    plan_step(next_step_size, shift, stiff);

    Update update = {value};
    const Parabola shifted[kHistory] = {{1, shift, shift * shift}, {0, 1, 2 * shift}, {0, 0, 1}};
    for (int k = 0; k < kHistory; ++k) {
      Combination& combination = update[1 + k];
      combination.slope = shifted[k][0] * increment[0] + shifted[k][1] * increment[1] +
                          shifted[k][2] * increment[2];
      combination.parabola = shifted[k];
      combination.parabola[0] -= combination.slope;
      update[0].slope += predictor[k] * combination.slope;
      for (int i = 0; i < kHistory; ++i)
        update[0].parabola[i] += predictor[k] * combination.parabola[i];
    }
    return update;
  }

 private:
  // Of 1, τ and τ² over the step, from -step_size to 0.
  static Parabola integrate_monomials(double step_size) {
    return {step_size, -step_size * step_size / 2, step_size * step_size * step_size / 3};
  }

  void plan_step(double next_step_size, double shift, bool stiff) {
    step_size = next_step_size;
    for (double& node : nodes) node -= shift;
    predictor = integrate_monomials(step_size);
    if (stiff) {
      predictor = {};
      for (int i = 0; i < kHistory; ++i) {
        const double weight = step_size * kStiffPredictor[i];
        predictor[0] += weight;
        predictor[1] += weight * nodes[i];
        predictor[2] += weight * nodes[i] * nodes[i];
      }
    }
    // The integral of the cubic that is 1 at the call and 0 at the nodes, by Simpson's rule. The
    // step starts at the newest node, which therefore adds nothing.
    double middle = 1;
    for (int i = 0; step_size > 0 && i < slope_count; ++i) middle *= 1 + step_size / (2 * nodes[i]);
    corrector = step_size * (1 + 4 * middle) / 6;
  }
};

// Converts the terms of a Combination to weights on the operands of a launch.
//
// The state is stored times `norm`, as the network takes it, so that a call needs no scaling pass.
// The integrated trace uses the same weights, with the dimension instead of the state and the
// trace of the network's Jacobian instead of its output.
class CoefficientWriter {
 public:
  CoefficientWriter(double* coefficients, const Point& point)
      : next_(coefficients + kHeaderSize), point_(point) {
    std::fill_n(coefficients, int(kHeaderSize), 0.0);
  }

  // Operands: the state, the output, and the chosen coefficients of the parabola.
  template <int... kCoefficients>
  void write_state(const Combination& combination, double scale = 1) {
    append({scale * (combination.value + get_state_weight(combination)) / point_.norm,
            scale * get_output_weight(combination), 0, 0,
            scale * combination.parabola[kCoefficients]...});
  }

  // Operands: the integral, the call's trace, the parabola and the dimension.
  void write_trace(const Combination& combination) {
    append({combination.value, get_output_weight(combination) * point_.norm, 0, 0,
            combination.parabola[0], combination.parabola[1], combination.parabola[2],
            get_state_weight(combination)});
  }

 private:
  double get_state_weight(const Combination& combination) const {
    return combination.slope * point_.on_state + combination.eps * point_.eps_on_state;
  }
  double get_output_weight(const Combination& combination) const {
    return combination.slope * point_.on_output + combination.eps * point_.eps_on_output;
  }
  void append(std::initializer_list<double> weights) {
    for (const double weight : weights) *next_++ = weight;
  }

  double* next_;
  const Point& point_;
};

}  // namespace sdekern::likelihood
