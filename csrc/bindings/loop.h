// The inner loop of a small run on the CPU, which alternates step launches and network calls.
//
// Between the calls of a small network, all other code runs on a cold cache. Allocating a tensor
// through torch, or a few Python calls, then cost more than a step of a hand-written loop.
#pragma once

#include <pybind11/stl.h>

#include <new>
#include <vector>

#include "operands.h"

namespace sdekern {
namespace {

// Checks an internal invariant.
void require(bool condition) {
  if (!condition)
    throw std::logic_error("The extension rejected its arguments. Please report this bug.");
}

int get_item_size(DType dtype) { return dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2; }

// A dense tensor of `count` elements, which torch frees with its last reference.
py::object allocate_tensor(dlpack::Tensor layout, int64_t count, void*& data) {
  // An aligned allocation would cost more than the step.
  constexpr size_t kAlignment = 64;
  char* block = new char[sizeof(dlpack::OwnedTensor) + kAlignment + count * layout.bits / 8];
  char* end = block + sizeof(dlpack::OwnedTensor);
  data = layout.data = end + -reinterpret_cast<uintptr_t>(end) % kAlignment;
  layout.byte_offset = 0;
  const auto deleter = [](dlpack::OwnedTensor* self) { delete[] reinterpret_cast<char*>(self); };
  void* object = nullptr;
  auto* described = new (block) dlpack::OwnedTensor{1, 0, nullptr, deleter, 0, layout};
  if (torch->table->import_owned(described, &object) != 0) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(static_cast<PyObject*>(object));
}

// Allocates the arguments of network calls, which contain one or two copies of the batch.
class InputAllocator {
 public:
  InputAllocator(const TensorView& state, DType dtype, bool integer_times)
      : state_(state), dtype_(dtype), integer_times_(integer_times), sizes_(2 * state.ndim()) {
    int64_t stride = 1;
    for (int d = state.ndim() - 1; d >= 0; stride *= state.size(d--)) {
      sizes_[d] = state.size(d);
      sizes_[state.ndim() + d] = stride;
    }
  }

  py::object allocate_x(int copies, Operand& operand) {
    dlpack::Tensor layout = state_.layout();
    sizes_[0] = copies * state_.size(0);
    layout.shape = sizes_.data();
    layout.strides = sizes_.data() + layout.ndim;
    layout.code = dtype_ == DType::bf16 ? dlpack::kBfloat : dlpack::kFloat;
    layout.bits = 8 * get_item_size(dtype_);
    operand.dtype = dtype_;
    return allocate_tensor(layout, copies * state_.size(), operand.data);
  }

  // In the state's precision, unless times are integers.
  py::object allocate_time(int copies, double value) const {
    dlpack::Tensor layout = state_.layout();
    const int64_t batch_size = copies * state_.size(0);
    const int64_t stride = 1;
    layout.ndim = 1;
    layout.shape = &batch_size;
    layout.strides = &stride;
    if (integer_times_) {
      layout.code = dlpack::kInt;
      layout.bits = 64;
    }
    void* data;
    py::object times = allocate_tensor(layout, batch_size, data);
    const auto fill = [&](auto time) {
      std::fill_n(static_cast<decltype(time)*>(data), batch_size, time);
    };
    integer_times_ ? fill(int64_t(value)) : layout.bits == 64 ? fill(value) : fill(float(value));
    return times;
  }

 private:
  const TensorView& state_;
  DType dtype_;
  bool integer_times_;
  std::vector<int64_t> sizes_;  // the shape, and then the strides
};

// Opens a contiguous tensor with the state's device and shape, but `copies` times its batch size.
bool open_like(py::handle object, const TensorView& state, int copies, Operand& operand) {
  TensorView view;
  if (!view.open(object) || !view.as_operand(operand) || !view.is_contiguous()) return false;
  if (!view.same_device(state) || view.ndim() != state.ndim()) return false;
  for (int d = 0; d < state.ndim(); ++d)
    if (view.size(d) != state.size(d) * (d ? 1 : copies)) return false;
  return true;
}

// Reads a Launch of sdekern/engine/prepared.py.
struct Launch {
  std::vector<double> coefficients;
  std::vector<int> reads, writes;
  bool noisy;
  int copies;

  explicit Launch(py::handle launch)
      : coefficients(launch.attr("row").cast<std::vector<double>>()),
        reads(launch.attr("reads").cast<std::vector<int>>()),
        writes(launch.attr("writes").cast<std::vector<int>>()),
        noisy(launch.attr("noisy").cast<bool>()),
        copies(launch.attr("copies").cast<int>()) {}
};

// Unpacking costs as much as a small step, so calls with at most one argument avoid it.
py::object call_network(py::handle network, py::handle x, py::handle time,
                        const py::tuple& arguments, const py::dict& keywords) {
  if (!keywords.empty() || arguments.size() > 1) return network(x, time, *arguments, **keywords);
  return arguments.empty() ? network(x, time) : network(x, time, *arguments.begin());
}

class Loop {
 public:
  Loop(const py::sequence& launches, std::vector<double> times) : times_(std::move(times)) {
    for (const py::handle entry : launches) {
      const Launch& launch = launches_.emplace_back(entry);
      const int outputs = 1 + launch.writes.size() + launch.copies;
      const int reads = launch.reads.size();
      require(outputs <= kMaxOutputs && reads <= kMaxHistory && launch.copies <= 2);
      require(int(launch.coefficients.size()) == count_coefficients(outputs, reads));
      for (const auto& indices : {launch.reads, launch.writes}) {
        for (const int index : indices) {
          require(index >= 0);
          buffer_count_ = std::max(buffer_count_, index + 1);
        }
      }
    }
    require(launches_.size() == times_.size() + 1);
  }

  // Applies every launch to the state `x` in place, with the same results as the stepper.
  //
  // `calls` contains (function, arguments, keywords) for one copy of the batch, and for two.
  // Outputs pass through up to three functions of the run: `make_contiguous` if they are not
  // contiguous, `apply_guidance` if they are still not usable or `guide_in_python` is set, and
  // `apply_mask` unless it is None.
  void finish(py::handle x, py::handle image, py::handle key, int input_dtype, bool integer_times,
              const std::vector<std::tuple<py::object, py::tuple, py::dict>>& calls,
              double guidance, bool guide_in_python, py::handle make_contiguous,
              py::handle apply_guidance, py::handle apply_mask) const {
    TensorView state;
    StepArgs args;
    require(state.open(x) && state.ndim() && state.size() && open_like(x, state, 1, args.x));
    require(state.device_type() == dlpack::kCpu && open_like(image, state, 1, args.out));
    args.extent = state.extent();
    args.uncond = {};
    args.table = nullptr;
    args.table_stride = 0;
    args.key = {};
    require(key.is_none() || read_key(key, state, args.extent, 1, args.key));
    const int64_t bytes = state.size() * get_item_size(args.x.dtype);
    std::vector<char> history(buffer_count_ * bytes);
    const auto get_buffer = [&](int n) {
      return Operand{history.data() + n * bytes, args.x.dtype};
    };
    const auto get_second_half = [&](Operand first) {
      first.data = static_cast<char*>(first.data) + state.size() * get_item_size(first.dtype);
      return first;
    };
    InputAllocator inputs(state, DType(input_dtype), integer_times);

    py::object out;
    for (size_t n = 0;; ++n) {
      const Launch& launch = launches_[n];
      args.outputs[0] = args.x;
      args.output_count = 1;
      args.history_count = 0;
      for (const int index : launch.reads) args.history[args.history_count++] = get_buffer(index);
      for (const int index : launch.writes) args.outputs[args.output_count++] = get_buffer(index);
      py::object input;
      if (launch.copies) {
        Operand& first = args.outputs[args.output_count++];
        input = inputs.allocate_x(launch.copies, first);
        if (launch.copies == 2) args.outputs[args.output_count++] = get_second_half(first);
      }
      double coefficients[kMaxCoefficients];
      args.coefficient_count =
          std::copy(launch.coefficients.begin(), launch.coefficients.end(), coefficients) -
          coefficients;
      coefficients[kGuidance] = guidance;
      args.noisy = launch.noisy;
      args.key.step = uint32_t(coefficients[kStep]);
      launch_on_device_of(
          state, [&](const LaunchContext& context) { launch_step(args, coefficients, context); });
      if (n == times_.size()) return;

      out = py::object();  // so that it is freed before the next call
      const auto& [function, arguments, keywords] = calls.at(launch.copies - 1);
      out = call_network(function, input, inputs.allocate_time(launch.copies, times_[n]), arguments,
                         keywords);
      int copies = launch.copies;
      if (guide_in_python || !(open_like(out, state, copies, args.out) ||
                               open_like(out = make_contiguous(out), state, copies, args.out)))
        require(
            open_like(out = make_contiguous(apply_guidance(n, out)), state, copies = 1, args.out));
      if (!apply_mask.is_none())
        require(open_like(out = apply_mask(n, out), state, copies, args.out));
      args.uncond = copies == 2 ? get_second_half(args.out) : Operand{};
    }
  }

 private:
  std::vector<Launch> launches_;
  std::vector<double> times_;
  int buffer_count_ = 0;
};

void bind_loop(py::module_& module) {
  py::class_<Loop>(module, "Loop", py::module_local())
      .def(py::init<const py::sequence&, std::vector<double>>())
      .def("finish", &Loop::finish);
}

}  // namespace
}  // namespace sdekern
