// Reads a torch.Tensor's metadata through the DLPack C exchange table, without linking libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

#include "../shared/launch.h"
#include "dlpack_abi.h"

namespace py = pybind11;

namespace sdekern {
namespace {

struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object tensor_type = module.attr("Tensor");
  py::object get_num_threads = module.attr("get_num_threads");
  py::object is_neg = tensor_type.attr("is_neg");
  py::object requires_grad = py::module_::import("sys").attr("intern")("requires_grad");
  const dlpack::ExchangeTable* table = py::capsule(tensor_type.attr("__dlpack_c_exchange_api__"))
                                           .get_pointer<dlpack::ExchangeTable>();

  Torch() {
    if (table->major != 1 || !table->describe || !table->import_owned)
      throw py::import_error(
          "this version of torch does not provide version 1 of the DLPack exchange table");
  }
};

// Created at import and never freed, since no Python object may be released after the interpreter.
const Torch* torch;

class TensorView {
 public:
  // False unless `object` is a strided base tensor that needs no gradient and whose memory contains
  // its values: torch stores a negation as a flag, and a zero tensor may have no storage.
  bool open(py::handle object) {
    if (!py::type::handle_of(object).is(torch->tensor_type)) return false;
    if (object.attr(torch->requires_grad).ptr() != Py_False) return false;
    if (torch->is_neg(object).ptr() != Py_False) return false;
    if (torch->table->describe(object.ptr(), &raw_) != 0) {
      PyErr_Clear();
      return false;
    }
    size_ = 1;
    for (int d = 0; d < raw_.ndim; ++d) size_ *= raw_.shape[d];
    return size_ == 0 || (has_storage(object) && !(address() & (item_size() - 1)));
  }

  const dlpack::Tensor& layout() const { return raw_; }
  char* data() const { return static_cast<char*>(raw_.data) + raw_.byte_offset; }
  int ndim() const { return raw_.ndim; }
  int64_t size() const { return size_; }
  int64_t size(int dimension) const { return raw_.shape[dimension]; }
  int32_t device_type() const { return raw_.device_type; }
  int32_t device_id() const { return raw_.device_id; }
  bool is_float64() const { return raw_.code == dlpack::kFloat && raw_.bits == 64; }
  bool is_int64() const { return raw_.code == dlpack::kInt && raw_.bits == 64; }

  bool as_operand(Operand& operand) const {
    const bool ieee = raw_.code == dlpack::kFloat;
    operand.data = data();
    operand.dtype = raw_.bits == 64   ? DType::f64
                    : raw_.bits == 32 ? DType::f32
                    : ieee            ? DType::f16
                                      : DType::bf16;
    return (ieee || raw_.code == dlpack::kBfloat) && raw_.bits >= 16;
  }

  // Dimension `first` is the batch; a tensor that ends before it is one sample.
  Extent extent(int first = 0) const {
    Extent extent = {raw_.ndim > first ? raw_.shape[first] : 1, 1};
    for (int d = first + 1; d < raw_.ndim; ++d) extent.sample_size *= raw_.shape[d];
    return extent;
  }

  bool is_contiguous() const { return is_dense(false); }
  bool is_channels_last() const { return raw_.ndim > 2 && is_dense(true); }

  bool same_device(const TensorView& other) const {
    return raw_.device_type == other.raw_.device_type && raw_.device_id == other.raw_.device_id;
  }

  bool same_shape(const TensorView& other) const {
    if (raw_.ndim != other.raw_.ndim || !same_device(other)) return false;
    for (int d = 0; d < raw_.ndim; ++d)
      if (raw_.shape[d] != other.raw_.shape[d]) return false;
    return true;
  }

  // For two tensors of the same shape.
  bool same_strides(const TensorView& other) const {
    for (int d = 0; size_ && d < raw_.ndim; ++d)
      if (raw_.shape[d] > 1 && raw_.strides[d] != other.raw_.strides[d]) return false;
    return true;
  }

  // These two are valid for dense tensors.
  bool overlaps(const TensorView& other) const {
    return data() < other.data() + other.size_ * other.item_size() &&
           other.data() < data() + size_ * item_size();
  }
  bool coincides(const TensorView& other) const {
    return data() == other.data() && raw_.bits == other.raw_.bits;
  }

 private:
  int item_size() const { return (raw_.bits + 7) / 8; }
  uint64_t address() const { return reinterpret_cast<uintptr_t>(data()); }

  // The address of a view without storage is its offset. Real addresses are rarely that low.
  bool has_storage(py::handle object) const {
    if (!raw_.data || address() >> 40) return raw_.data != nullptr;
    return address() != object.attr("storage_offset")().cast<uint64_t>() * item_size();
  }

  // Orders dimensions from the fastest varying (rank 0) to the slowest.
  int get_dimension(int rank, bool channels_last) const {
    const int last = raw_.ndim - 1;
    return !channels_last ? last - rank : rank == 0 ? 1 : rank == last ? 0 : last + 1 - rank;
  }

  bool is_dense(bool channels_last) const {
    int64_t expected = 1;
    for (int rank = 0; size_ && rank < raw_.ndim; ++rank) {
      const int d = get_dimension(rank, channels_last);
      if (raw_.shape[d] > 1 && raw_.strides[d] != expected) return false;
      expected *= raw_.shape[d];
    }
    return true;
  }

  dlpack::Tensor raw_;
  int64_t size_;
};

}  // namespace
}  // namespace sdekern
