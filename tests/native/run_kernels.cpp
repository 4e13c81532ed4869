// Runs every CPU kernel on exactly sized buffers, and prints the instruction set, a hash of the
// noise and a hash of all that they wrote.
#include <cinttypes>
#include <cstdio>
#include <list>
#include <vector>

#include "../../csrc/shared/launch.h"

using namespace sdekern;

namespace {

const LaunchContext kContext = {-1, nullptr, 2};
std::list<std::vector<unsigned char>> buffers;
uint64_t noise_hash = 14695981039346656037u, output_hash = noise_hash;

void update_hash(const void* data, size_t bytes, uint64_t& hash = output_hash) {
  for (size_t i = 0; i < bytes; ++i)
    hash = (hash ^ static_cast<const unsigned char*>(data)[i]) * 1099511628211u;
}

Operand make_random_operand(Extent extent, int64_t probes, DType dtype, Distribution distribution) {
  const size_t width = dtype == DType::f64 ? 8 : dtype == DType::f32 ? 4 : 2;
  const Operand operand = {
      buffers.emplace_back(probes * extent.batch_size * extent.sample_size * width).data(), dtype};
  const NoiseKey key = {buffers.size(), nullptr, 0, 3, nullptr, 1, 256};
  launch_fill({{extent, probes, key, nullptr}, operand, distribution}, kContext);
  update_hash(operand.data, buffers.back().size(), noise_hash);
  return operand;
}

void run_all_kernels(Extent extent, DType dtype, int outputs) {
  const auto normals = [&](DType type) {
    return make_random_operand(extent, 1, type, Distribution::normal);
  };
  const std::vector<int64_t> ids(extent.batch_size, 5);
  StepArgs step{};
  step.extent = extent;
  step.x = normals(dtype);
  step.out = normals(DType::f16);
  step.uncond = make_random_operand(extent, 1, DType::bf16, Distribution::uniform);
  step.history_count = 2 * outputs;
  for (int i = 0; i < step.history_count; ++i) step.history[i] = i ? step.x : normals(DType::f32);
  step.output_count = outputs;
  for (int j = 0; j < outputs; ++j) step.outputs[j] = normals(DType(j % 4));
  step.coefficient_count = kHeaderSize + outputs * (kFirstHistory + step.history_count);
  std::vector<double> table(extent.batch_size * step.coefficient_count);
  for (size_t i = 0; i < table.size(); ++i) table[i] = 0.25 * double(i % 7);
  step.key = {7, ids.data(), 1, 0, ids.data(), 0, 0};
  step.noisy = outputs % 2;
  step.table = outputs % 3 ? table.data() : nullptr;
  step.table_stride = step.table ? step.coefficient_count : 0;
  launch_step(step, table.data(), kContext);

  // Sums of signs are exact, so they do not depend on the width of a register.
  const int64_t chunk_count = extent.batch_size * count_chunks(extent.sample_size);
  std::vector<double> total(extent.batch_size), scratch(chunk_count),
      moments(kMoments * extent.batch_size);
  const std::vector<uint32_t> sign_mask((extent.sample_size + 31) / 32, 0x9E3779B9u);
  const Operand signs = make_random_operand(extent, 2, dtype, Distribution::signs),
                terms = normals(dtype);
  const ProbeArgs probes = {extent, 2, step.key, outputs % 2 ? sign_mask.data() : nullptr};
  launch_trace({probes, signs, terms, total.data(), false, scratch.data(), 0.5, nullptr, 0},
               kContext);

  // So are sums of small multiples of signs.
  if (outputs > 1) {
    scratch = std::vector<double>(kMoments * chunk_count);
    MomentArgs sums = {step, moments.data(), scratch.data()};
    sums.x = signs;
    sums.out = terms;
    sums.uncond = {};
    for (Operand& slot : sums.history) slot = terms;
    sums.table = table.data();
    launch_moments(sums, kContext);
  }

  update_hash(moments.data(), moments.size() * sizeof(double));
  update_hash(total.data(), total.size() * sizeof(double));
  for (const auto& buffer : buffers) update_hash(buffer.data(), buffer.size());
  buffers.clear();
}

}  // namespace

int main() {
  const Extent extents[] = {{1, 1},   {600, 1}, {700, 2},  {517, 3},  {300, 9},
                            {35, 61}, {33, 65}, {3, 1023}, {2, 2048}, {3, 4099}};
  for (const Extent extent : extents)
    for (int dtype = 0; dtype < 4; ++dtype)
      for (int outputs = 1; outputs <= kMaxOutputs; ++outputs)
        run_all_kernels(extent, DType(dtype), outputs);
  std::printf("%s %016" PRIx64 " %016" PRIx64 "\n", get_description(), noise_hash, output_hash);
}
