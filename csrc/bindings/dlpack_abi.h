// The subset of the DLPack 1.x ABI that is used here. torch ships dlpack.h, but it is not a build
// requirement. tests/native/test_builds.py compares these declarations with that header.
#pragma once

#include <cstdint>

namespace sdekern::dlpack {

enum Device : int32_t { kCpu = 1, kCuda = 2, kRocm = 10 };
enum Code : uint8_t { kInt = 0, kFloat = 2, kBfloat = 4 };

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct OwnedTensor {
  uint32_t major, minor;
  void* context;
  void (*deleter)(OwnedTensor* self);
  uint64_t flags;
  Tensor tensor;
};

struct ExchangeTable {
  uint32_t major, minor;
  void *previous_table, *allocate, *export_owned;
  int (*import_owned)(OwnedTensor* tensor, void** object);
  int (*describe)(void* object, Tensor* tensor);
  int (*current_stream)(int32_t device_type, int32_t device_id, void** stream);
};

}  // namespace sdekern::dlpack
