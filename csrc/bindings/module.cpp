// The Python module of one native back end; the build links it once for each.
//
// A kernel runs only if its operands are valid and dense. Otherwise it writes nothing and returns
// False, and Python either raises an error or copies the operands. With `kLaunch` false a function
// only returns that verdict, which is how the Triton back end validates its operands.
#include "operands.h"

#if !SK_HAS_CUDA
#include "likelihood.h"
#include "loop.h"
#endif

namespace sdekern {
namespace {

using py::handle;

// The last `reduced_count` outputs have no tensor. Coefficients passed by value go to `values`.
bool read_step(handle coefficients, handle x, handle out, handle outputs, handle history,
               handle uncond, handle key, int reduced_count, StepOperands& operands, StepArgs& args,
               double* values) {
  args.uncond = {};
  args.table = nullptr;
  args.table_stride = 0;
  args.key = {};
  args.noisy = !key.is_none();

  const TensorView& state = operands.state();
  if (!operands.read_input(x, args.x)) return false;
  // Noise follows an element's logical index, which only a contiguous tensor stores in order.
  if (!state.is_contiguous() && (args.noisy || !state.is_channels_last())) return false;
  const auto read_history = [&](handle tensor, int n) {
    return operands.read_input(tensor, args.history[n]);
  };
  const auto read_output = [&](handle tensor, int n) {
    return operands.read_output(tensor, args.outputs[n]);
  };
  if (!operands.read_input(out, args.out) ||
      !(uncond.is_none() || operands.read_input(uncond, args.uncond)) ||
      !read_each(history, kMaxHistory, args.history_count, read_history) ||
      !read_each(outputs, kMaxOutputs - reduced_count, args.output_count, read_output))
    return false;
  args.output_count += reduced_count;
  args.coefficient_count = count_coefficients(args.output_count, args.history_count);
  args.extent = state.extent();
  if (!args.output_count || (args.noisy && !read_key(key, state, args.extent, 1, args.key)))
    return false;
  return py::isinstance<py::tuple>(coefficients)
             ? read_coefficients(coefficients, args, values)
             : read_per_sample(coefficients, state, args.extent.batch_size, args.coefficient_count,
                               args.table, args.table_stride);
}

template <bool kLaunch>
bool step(handle coefficients, handle x, handle out, handle outputs, handle history, handle uncond,
          handle key) {
  StepOperands operands;
  StepArgs args;
  double values[kMaxCoefficients];
  return read_step(coefficients, x, out, outputs, history, uncond, key, 0, operands, args,
                   values) &&
         launch_on_device_of<kLaunch>(operands.state(), [&](const LaunchContext& context) {
           launch_step(args, values, context);
         });
}

// Opens exactly `count` float64 values that a kernel may write.
bool open_sums(handle object, const TensorView& reference, int64_t count, double*& data) {
  TensorView sums;
  if (!sums.open(object) || !sums.same_device(reference) || !sums.is_float64()) return false;
  data = reinterpret_cast<double*>(sums.data());
  return sums.size() == count && sums.is_contiguous() && !sums.overlaps(reference);
}

// If a sample has several chunks, torch allocates scratch memory for their sums.
template <bool kLaunch, class Args>
bool launch_reduction(handle sums, const TensorView& tensor, Args& args,
                      void (*launch)(const Args&, const LaunchContext&)) {
  const int64_t chunk_count = count_chunks(args.extent.sample_size);
  const int64_t count = args.extent.batch_size * chunk_count * Args::kSums;
  args.scratch = nullptr;
  const py::object scratch =
      kLaunch && chunk_count > 1 ? sums.attr("new_empty")(count) : py::object();
  return (!scratch || open_sums(scratch, tensor, count, args.scratch)) &&
         launch_on_device_of<kLaunch>(tensor,
                                      [&](const LaunchContext& context) { launch(args, context); });
}

template <bool kLaunch>
bool moments(handle sums, handle coefficients, handle x, handle out, handle outputs,
             handle history) {
  StepOperands operands;
  MomentArgs args;
  double values[kMaxCoefficients];
  const TensorView& state = operands.state();
  // Samples with no elements launch no kernel, which would leave their sums unwritten.
  return read_step(coefficients, x, out, outputs, history, Py_None, Py_None, kReducedOutputs,
                   operands, args, values) &&
         args.table && state.size() && state.is_contiguous() &&
         open_sums(sums, state, kMoments * args.extent.batch_size, args.moments) &&
         launch_reduction<kLaunch>(sums, state, args, launch_moments);
}

// Opens a contiguous tensor, (probes, batch, ...) if `stacked` and else (batch, ...), and its
// noise.
bool read_probes(handle object, bool stacked, handle key, handle step, handle sign_mask,
                 TensorView& view, Operand& operand, ProbeArgs& args) {
  if (!view.open(object) || !view.as_operand(operand)) return false;
  if (view.ndim() < int(stacked) || !view.is_contiguous()) return false;
  args.extent = view.extent(stacked);
  args.probes = stacked ? view.size(0) : 1;
  if (!sign_mask.is_none()) {
    const int64_t* words;
    int64_t stride;
    if (!read_per_sample(sign_mask, view, 1, (args.extent.sample_size + 63) / 64, words, stride))
      return false;
    args.sign_mask = reinterpret_cast<const uint32_t*>(words);  // every target is little-endian
  }
  return args.probes > 0 && read_key(key, view, args.extent, args.probes, args.key) &&
         read_integer(step, args.key.step);
}

template <bool kLaunch>
bool fill(handle target, bool stacked, handle distribution, handle key, handle step,
          handle sign_mask) {
  FillArgs args{};
  TensorView view;
  int64_t code;
  if (!read_below(distribution, int(Distribution::signs) + 1, code)) return false;
  args.distribution = Distribution(code);
  return read_probes(target, stacked, key, step, sign_mask, view, args.target, args) &&
         launch_on_device_of<kLaunch>(
             view, [&](const LaunchContext& context) { launch_fill(args, context); });
}

template <bool kLaunch>
bool trace(handle total, handle products, handle weight, handle key, handle step, handle sign_mask,
           handle terms, bool accumulate) {
  TraceArgs args{};
  TensorView view, terms_view;
  args.accumulate = accumulate;
  if (!read_probes(products, true, key, step, sign_mask, view, args.products, args)) return false;
  if (!read_finite(weight, args.weight) &&
      !read_per_sample(weight, view, args.extent.batch_size, 1, args.weights, args.weight_stride))
    return false;
  if (!terms.is_none() &&
      !(terms_view.open(terms) && terms_view.as_operand(args.terms) &&
        args.terms.dtype == args.products.dtype && terms_view.same_device(view) &&
        terms_view.size() * args.probes == view.size() && terms_view.is_contiguous() &&
        !terms_view.overlaps(view)))
    return false;
  return (accumulate || view.size()) &&
         open_sums(total, view, args.extent.batch_size, args.total) &&
         launch_reduction<kLaunch>(total, view, args, launch_trace);
}

// Only an exponent of all ones carries into the sign bit when one is added to it.
template <class Word, int kMantissaBits>
bool exponents_are_finite(const void* data, int64_t count) {
  constexpr Word sign = Word(1) << (8 * sizeof(Word) - 1), one = Word(1) << kMantissaBits;
  Word carries = 0;
  for (int64_t i = 0; i < count; ++i)
    carries |= Word((static_cast<const Word*>(data)[i] & (sign - one)) + one);
  return !(carries & sign);
}

// True only for a dense host tensor of finite values.
bool is_finite_host_tensor(handle object) {
  TensorView view;
  Operand values;
  if (!view.open(object) || !view.as_operand(values) || view.device_type() != dlpack::kCpu ||
      !(view.is_contiguous() || view.is_channels_last()))
    return false;
  switch (values.dtype) {
    case DType::f32: return exponents_are_finite<uint32_t, 23>(values.data, view.size());
    case DType::f64: return exponents_are_finite<uint64_t, 52>(values.data, view.size());
    case DType::f16: return exponents_are_finite<uint16_t, 10>(values.data, view.size());
    default: return exponents_are_finite<uint16_t, 7>(values.data, view.size());
  }
}

template <bool kLaunch>
void bind_kernels(py::module_ module) {
  module.def("step", step<kLaunch>);
  module.def("moments", moments<kLaunch>);
  module.def("fill", fill<kLaunch>);
  module.def("trace", trace<kLaunch>);
}

void bind(py::module_& module) {
  torch = new Torch;
  module.attr("description") = get_description();
  bind_kernels<true>(module);
  module.def("is_finite_host_tensor", is_finite_host_tensor);
#if !SK_HAS_CUDA
  bind_kernels<false>(module.def_submodule("validators"));
  bind_loop(module);
  likelihood::bind(module);
#endif
}

}  // namespace
}  // namespace sdekern

// The indirection expands SK_MODULE.
#define SK_DEFINE(name) \
  PYBIND11_MODULE(name, module) { sdekern::bind(module); }
SK_DEFINE(SK_MODULE)
