// Reads a kernel's arguments from Python objects, and launches it on its tensors' device.
#pragma once

#include "tensor.h"

#include <algorithm>
#include <cmath>

namespace sdekern {
namespace {

constexpr int64_t kIdLimit = int64_t(1) << 48;
constexpr int64_t kStepLimit = int64_t(1) << 32;
constexpr int64_t kStreamLimit = 1 << 16;
constexpr int64_t kMaxSampleSize = int64_t(1) << 34;
// A smaller job ends before another thread could make use of the GIL.
constexpr int64_t kMinElementsWithoutGil = 8192;

// Unlike a cast, these reject objects that would need a conversion.
template <class Integer>
bool read_integer(py::handle object, Integer& value) {
  py::detail::make_caster<Integer> caster;
  if (!PyLong_Check(object.ptr()) || PyBool_Check(object.ptr()) || !caster.load(object, false))
    return false;
  value = caster;
  return true;
}

bool read_below(py::handle object, int64_t limit, int64_t& value) {
  return read_integer(object, value) && value >= 0 && value < limit;
}

bool read_finite(py::handle object, double& value) {
  if (py::isinstance<py::float_>(object)) {
    value = py::reinterpret_borrow<py::float_>(object);
    return std::isfinite(value);
  }
  int64_t integer;
  if (!read_integer(object, integer)) return false;
  value = double(integer);
  return true;
}

// Reads the items of a tuple or a list without a Python call for each.
template <class Read>
bool read_each(py::handle sequence, int max_count, int& count, Read read) {
  count = 0;
  const auto all = [&](auto items) {
    for (const py::handle item : items)
      if (count == max_count || !read(item, count++)) return false;
    return true;
  };
  if (py::isinstance<py::tuple>(sequence)) return all(py::reinterpret_borrow<py::tuple>(sequence));
  return py::isinstance<py::list>(sequence) && all(py::reinterpret_borrow<py::list>(sequence));
}

// Reads a table on the device of `reference`: `width` values per sample, or `width` shared values.
template <class T>
bool read_per_sample(py::handle object, const TensorView& reference, int64_t batch_size,
                     int64_t width, const T*& data, int64_t& stride) {
  TensorView view;
  if (!view.open(object) || !view.same_device(reference) || !view.is_contiguous()) return false;
  if (!(std::is_integral_v<T> ? view.is_int64() : view.is_float64())) return false;
  data = reinterpret_cast<const T*>(view.data());
  stride = view.size() == width ? 0 : width;
  return view.size() == width || view.size() == batch_size * width;
}

// A key is (seed, ids, stream), as in sdekern/kernels/noise.py.
bool read_key(py::handle object, const TensorView& reference, Extent extent, int64_t probes,
              NoiseKey& key) {
  py::handle fields[3];
  int count;
  if (!read_each(object, 3, count,
                 [&](py::handle field, int n) { return bool(fields[n] = field); }) ||
      count != 3)
    return false;
  const auto [seed, ids, first_stream] = fields;
  if (!read_integer(seed, key.seed) &&
      !read_per_sample(seed, reference, extent.batch_size, 1, key.seeds, key.seed_stride))
    return false;
  int64_t stride, stream;
  if (!read_below(ids, kIdLimit - extent.batch_size + 1, key.first_id) &&
      !(read_per_sample(ids, reference, extent.batch_size, 1, key.ids, stride) &&
        (stride || extent.batch_size == 1)))
    return false;
  if (!read_below(first_stream, kStreamLimit - probes + 1, stream)) return false;
  key.stream = uint32_t(stream);
  return extent.sample_size <= kMaxSampleSize;
}

// Without `kLaunch`, only checks that some back end can address the memory.
template <bool kLaunch = true, class Launch>
bool launch_on_device_of(const TensorView& tensor, Launch launch) {
  if constexpr (!kLaunch) {
    const int32_t type = tensor.device_type();
    return type == dlpack::kCpu || type == dlpack::kCuda || type == dlpack::kRocm;
  }
  LaunchContext context = {-1, nullptr, 1};
  if (SK_HAS_CUDA && tensor.device_type() == dlpack::kCuda) {
    context.device = tensor.device_id();
    if (torch->table->current_stream(dlpack::kCuda, context.device, &context.stream) != 0)
      throw py::error_already_set();
  } else if (tensor.device_type() != dlpack::kCpu) {
    return false;
  }
  if (tensor.size() == 0) return true;
  if (context.device >= 0 || tensor.size() < kMinElementsWithoutGil) {
    launch(context);
  } else {
    context.thread_count = py::cast<int>(torch->get_num_threads());
    const py::gil_scoped_release unlocked;
    launch(context);
  }
  return true;
}

bool read_coefficients(py::handle object, StepArgs& args, double* coefficients) {
  const double max_value = args.x.dtype == DType::f64 ? HUGE_VAL : 0x1.fffffep127;
  const auto read = [&](py::handle item, int n) {
    return read_finite(item, coefficients[n]) && std::fabs(coefficients[n]) <= max_value;
  };
  int count;
  if (!read_each(object, args.coefficient_count, count, read) || count != args.coefficient_count)
    return false;
  if (coefficients[kStep] < 0 || coefficients[kStep] >= kStepLimit ||
      coefficients[kStep] != std::floor(coefficients[kStep]))
    return false;
  args.key.step = uint32_t(coefficients[kStep]);
  return true;
}

// The tensors of one step, all in the memory order of the state, which is the first.
class StepOperands {
 public:
  const TensorView& state() const { return views_[0]; }

  bool read_input(py::handle object, Operand& operand) {
    if (!open(object, operand)) return false;
    input_count_ = ++count_;
    return true;
  }

  // An output may be exactly one of the inputs, and must not overlap any operand otherwise.
  bool read_output(py::handle object, Operand& operand) {
    const TensorView& view = views_[count_];
    if (!open(object, operand)) return false;
    for (int i = 0; i < count_; ++i)
      if (view.overlaps(views_[i]) && !(i < input_count_ && view.coincides(views_[i])))
        return false;
    ++count_;
    return true;
  }

 private:
  // Querying torch is max_count of the cost of a small step, so a repeated tensor is queried once.
  bool open(py::handle object, Operand& operand) {
    TensorView& view = views_[count_];
    objects_[count_] = object;
    int first = 0;
    while (!objects_[first].is(object)) ++first;
    if (first < count_) {
      view = views_[first];
    } else if (!view.open(object) || !view.same_shape(state()) || !view.same_strides(state())) {
      return false;
    }
    return view.as_operand(operand);
  }

  static constexpr int kCapacity = 3 + kMaxHistory + kMaxOutputs;
  TensorView views_[kCapacity];
  py::handle objects_[kCapacity];
  int count_ = 0;
  int input_count_ = 0;
};

}  // namespace
}  // namespace sdekern
