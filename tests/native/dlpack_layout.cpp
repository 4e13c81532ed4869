// Compiles only if csrc/bindings/dlpack_abi.h has the layout of DLPack's own header.
#include <ATen/dlpack.h>

#include <cstddef>

#include "../../csrc/bindings/dlpack_abi.h"

using namespace sdekern::dlpack;

#define CHECK_FIELD(Actual, actual, Expected, expected)                    \
  static_assert(offsetof(Actual, actual) == offsetof(Expected, expected) && \
                sizeof(Actual{}.actual) == sizeof(Expected{}.expected))

static_assert(DLPACK_MAJOR_VERSION == 1);
static_assert(kCpu == int(kDLCPU) && kCuda == int(kDLCUDA) && kRocm == int(kDLROCM));
static_assert(kInt == int(kDLInt) && kFloat == int(kDLFloat) && kBfloat == int(kDLBfloat));
static_assert(sizeof(Tensor) == sizeof(DLTensor));
static_assert(sizeof(OwnedTensor) == sizeof(DLManagedTensorVersioned));

CHECK_FIELD(Tensor, data, DLTensor, data);
CHECK_FIELD(Tensor, device_type, DLTensor, device.device_type);
CHECK_FIELD(Tensor, device_id, DLTensor, device.device_id);
CHECK_FIELD(Tensor, ndim, DLTensor, ndim);
CHECK_FIELD(Tensor, code, DLTensor, dtype.code);
CHECK_FIELD(Tensor, bits, DLTensor, dtype.bits);
CHECK_FIELD(Tensor, lanes, DLTensor, dtype.lanes);
CHECK_FIELD(Tensor, shape, DLTensor, shape);
CHECK_FIELD(Tensor, strides, DLTensor, strides);
CHECK_FIELD(Tensor, byte_offset, DLTensor, byte_offset);
CHECK_FIELD(OwnedTensor, major, DLManagedTensorVersioned, version.major);
CHECK_FIELD(OwnedTensor, minor, DLManagedTensorVersioned, version.minor);
CHECK_FIELD(OwnedTensor, context, DLManagedTensorVersioned, manager_ctx);
CHECK_FIELD(OwnedTensor, deleter, DLManagedTensorVersioned, deleter);
CHECK_FIELD(OwnedTensor, flags, DLManagedTensorVersioned, flags);
CHECK_FIELD(OwnedTensor, tensor, DLManagedTensorVersioned, dl_tensor);
CHECK_FIELD(ExchangeTable, major, DLPackExchangeAPI, header.version.major);
CHECK_FIELD(ExchangeTable, import_owned, DLPackExchangeAPI, managed_tensor_to_py_object_no_sync);
CHECK_FIELD(ExchangeTable, describe, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
CHECK_FIELD(ExchangeTable, current_stream, DLPackExchangeAPI, current_work_stream);
