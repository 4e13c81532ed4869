// The host's part of a likelihood solve, on numpy arrays. Only the `cpu` module has it.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstring>
#include <vector>

#include "../likelihood/sample.h"

namespace sdekern::likelihood {
namespace {

namespace py = pybind11;
using Doubles = py::array_t<double>;

// One number for each sample, or one for all.
class Column {
 public:
  Column(Doubles values, size_t batch_size) : values_(std::move(values)) {
    if (values_.ndim() > 1 || (values_.size() != 1 && size_t(values_.size()) != batch_size))
      throw py::value_error("expected one number, or one for each sample");
    stride_ = values_.size() == 1 ? 0 : values_.strides(0) / py::ssize_t(sizeof(double));
  }
  double operator[](size_t sample) const { return values_.data()[sample * stride_]; }

 private:
  Doubles values_;
  py::ssize_t stride_;
};

// A struct of doubles for each sample, as (fields, batch_size). `bind_fields` names the fields.
template <class Fields>
struct Table {
  static constexpr size_t kCount = sizeof(Fields) / sizeof(double);
  size_t batch_size;
  Doubles array{std::vector<size_t>{kCount, batch_size}};
  double* data = array.mutable_data();

  void set(size_t sample, const Fields& fields) {
    double values[kCount];
    std::memcpy(values, &fields, sizeof fields);
    for (size_t i = 0; i < kCount; ++i) data[i * batch_size + sample] = values[i];
  }
};

template <class Fields>
void bind_fields(py::module_& module, const char* name) {
  const py::object names = py::dtype::of<Fields>().attr("names");
  module.attr(name) = py::module_::import("collections").attr("namedtuple")(name, names);
}

class Batch {
 public:
  explicit Batch(size_t count) : samples_(count, Sample{}) {}

  // A view, which is valid until `keep`.
  py::array_t<Progress> progress() {
    const Progress* first = samples_.data();
    return {{samples_.size()}, {sizeof(Sample)}, first, py::cast(this)};
  }

  // In place, so that an old view reads no freed memory.
  void compact_batch(const py::array_t<int64_t>& ascending_indices) {
    for (py::ssize_t i = 0; i < ascending_indices.size(); ++i)
      samples_.at(i) = samples_.at(ascending_indices.at(i));
    samples_.resize(ascending_indices.size());
  }

  // Whether every sample's call was finite.
  bool accept_steps(const Limits& limits, Doubles residual_squared, Doubles eps_squared,
                    Doubles linear_residual_squared, Doubles trace) {
    const size_t count = samples_.size();
    const Column residuals(residual_squared, count);
    const Column eps(eps_squared, count);
    const Column linear(linear_residual_squared, count);
    const Column traces(trace, count);
    bool finite = true;
    for (size_t i = 0; i < count; ++i)
      finite &= samples_[i].accept_step({residuals[i], eps[i], linear[i], traces[i]}, limits);
    return finite;
  }

  py::dict advance(py::handle point, bool summed, bool traced) {
    const size_t count = samples_.size();
    const auto get_column = [&](const char* name) {
      return Column(Doubles(point.attr(name)), count);
    };
    const Column time = get_column("time");
    const Column norm = get_column("norm");
    const Column noise_fraction = get_column("noise_fraction");
    const Column on_state = get_column("on_state");
    const Column on_output = get_column("on_output");
    const Column eps_on_state = get_column("eps_on_state");
    const Column eps_on_output = get_column("eps_on_output");
    Doubles state = allocate_table(1 + kHistory + 2 * summed, kHistory);
    Doubles trace = traced ? allocate_table(1 + kHistory + 2, kHistory + 1) : Doubles();
    Table<StepTaken> steps{count};
    Table<Integrand> integrands{count};
    Table<NextCall> next_calls{count};
    Table<TraceSums> trace_sums{count};
    for (size_t i = 0; i < count; ++i) {
      const Point next = {time[i],           norm[i],         on_state[i],     on_output[i],
                          noise_fraction[i], eps_on_state[i], eps_on_output[i]};
      double* trace_coefficients = traced ? trace.mutable_data(i) : nullptr;
      const Record record =
          samples_[i].advance(next, state.mutable_data(i), trace_coefficients, summed);
      steps.set(i, record.step), integrands.set(i, record.integrand);
      next_calls.set(i, record.next_call), trace_sums.set(i, record.trace_sums);
    }
    using namespace py::literals;
    const py::tuple updates =
        traced ? py::tuple(py::make_tuple(state, trace)) : py::tuple(py::make_tuple(state));
    return py::dict("updates"_a = updates, "step"_a = steps.array, "integrand"_a = integrands.array,
                    "next_call"_a = next_calls.array, "trace_sums"_a = trace_sums.array);
  }

  // Includes the coefficients of the linear residual if a sample may be stiff.
  py::list get_residual_coefficients() const {
    py::list tables;
    const auto write = [&](int history_count, auto writer) {
      Doubles table = allocate_table(2, history_count);
      for (size_t i = 0; i < samples_.size(); ++i) (samples_[i].*writer)(table.mutable_data(i));
      tables.append(table);
    };
    write(1, &Sample::write_residual_coefficients);
    if (std::any_of(samples_.begin(), samples_.end(), std::mem_fn(&Sample::may_be_stiff)))
      write(2, &Sample::write_linear_coefficients);
    return tables;
  }

 private:
  Doubles allocate_table(int output_count, int history_count) const {
    return Doubles(std::vector<size_t>{samples_.size(),
                                       size_t(count_coefficients(output_count, history_count))});
  }

  std::vector<Sample> samples_;
};

// Lets the formulas of sample.h run on tensors, through Python's operators.
struct Tensor {
  py::object of;

  Tensor(py::object value) : of(std::move(value)) {}
  Tensor(double value) : of(py::float_(value)) {}
  friend Tensor operator+(const Tensor& a, const Tensor& b) { return a.of + b.of; }
  friend Tensor operator-(const Tensor& a, const Tensor& b) { return a.of - b.of; }
  friend Tensor operator*(const Tensor& a, const Tensor& b) { return a.of * b.of; }
  friend Tensor operator/(const Tensor& a, const Tensor& b) { return a.of / b.of; }
  friend Tensor square_root(const Tensor& value) { return value.of.attr("sqrt")(); }
  friend Tensor clip(const Tensor& value, double low, double high) {
    return value.of.attr("clip")(low, high);
  }
};

void bind(py::module_& module) {
  using namespace py::literals;
  PYBIND11_NUMPY_DTYPE(Progress, position, target, next_step_size, next_target, size, dimensions,
                       trace,
                       calls, stiff_calls, running, accepted, non_finite, stalled);
  PYBIND11_NUMPY_DTYPE(StepTaken, step_size, noise_fraction, on_state, stiff);
  PYBIND11_NUMPY_DTYPE(Integrand, position, width, offset, on_terms);
  PYBIND11_NUMPY_DTYPE(NextCall, time, on_state, on_trace);
  PYBIND11_NUMPY_DTYPE(TraceSums, residual, eps);
  bind_fields<StepTaken>(module, "StepTaken");
  bind_fields<Integrand>(module, "Integrand");
  bind_fields<NextCall>(module, "NextCall");
  bind_fields<TraceSums>(module, "TraceSums");
  module.attr("HISTORY") = kHistory;

  py::class_<Limits>(module, "Limits", py::module_local())
      .def(py::init<double, double, double, double, double, bool>(), py::kw_only(), "tolerance"_a,
           "max_step_size"_a, "max_stiff_calls"_a, "end"_a, "rounding"_a, "exact_trace"_a)
      .def_readwrite("initial_step_size", &Limits::initial_step_size);
  py::class_<Batch>(module, "Adams", py::module_local())
      .def(py::init<size_t>())
      .def("progress", &Batch::progress)
      .def("compact_batch", &Batch::compact_batch)
      .def("accept_steps", &Batch::accept_steps, "limits"_a, py::kw_only(), "residual_squared"_a,
           "eps_squared"_a, "linear_residual_squared"_a, "trace"_a)
      .def("advance", &Batch::advance, "point"_a, "summed"_a, "traced"_a)
      .def("get_residual_coefficients", &Batch::get_residual_coefficients);
  module.def("estimate_eps_rounding",
             [](double rounding, py::object size, py::object eps, py::object noise_fraction) {
               return estimate_eps_rounding<Tensor>(rounding, size, eps, noise_fraction).of;
             });
  module.def("estimate_missed_trace",
             [](py::object step_size, py::object residual, double elements) {
               return estimate_missed_trace<Tensor>(step_size, residual, elements).of;
             });
}

}  // namespace
}  // namespace sdekern::likelihood
