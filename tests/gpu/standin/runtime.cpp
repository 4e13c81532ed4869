// A CUDA runtime and driver with two devices and no GPU. Device memory is host memory, a launch
// does nothing, and the rules of stream capture are enforced. Undefined functions succeed.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

namespace {

constexpr int kDevices = 2;
constexpr size_t kMemory = size_t(16) << 30;

struct Block {
  size_t size;
  bool pinned;
};
std::map<const char*, Block> blocks;
std::mutex blocks_lock;

thread_local int device;
thread_local bool has_context;
char contexts[kDevices];
thread_local cudaError_t last_error;
thread_local cudaStream_t configured_stream;
cudaStream_t captured_stream;
bool capture_is_broken;
unsigned long long capture_id;

template <class Handle>
cudaError_t new_handle(Handle* handle) {
  *handle = reinterpret_cast<Handle>(new double);  // an event keeps its time there
  return cudaSuccess;
}

cudaError_t allocate(void** pointer, size_t size, bool pinned) {
  *pointer = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*pointer == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  const std::lock_guard<std::mutex> locked(blocks_lock);
  blocks[static_cast<char*>(*pointer)] = {size, pinned};
  return cudaSuccess;
}

}  // namespace

extern "C" {

// Counters that the tests read.
std::atomic<long> standin_launches, standin_syncs, standin_devices_used;
long standin_last_stream, standin_last_device;

static bool is_captured(cudaStream_t stream) { return captured_stream && stream == captured_stream; }

static cudaError_t synchronize(cudaStream_t stream) {
  ++standin_syncs;
  if (!is_captured(stream)) return cudaSuccess;
  capture_is_broken = true;
  return last_error = cudaErrorStreamCaptureUnsupported;
}

cudaError_t standin_launch(cudaStream_t stream) {
  ++standin_launches;
  standin_last_stream = long(stream);
  standin_last_device = device;
  if (is_captured(stream) && capture_is_broken) return last_error = cudaErrorStreamCaptureInvalidated;
  return cudaSuccess;
}

// Errors

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }
const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorStreamCaptureUnsupported)
    return "operation not permitted when stream is capturing";
  if (error == cudaErrorStreamCaptureInvalidated)
    return "operation failed due to a previous error during capture";
  return "mock CUDA runtime error";
}

// Devices

cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }
cudaError_t cudaGetDeviceCount(int* count) { return *count = kDevices, cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { return *index = device, cudaSuccess; }
cudaError_t cudaSetDevice(int index) {
  if (index >= kDevices) return last_error = cudaErrorInvalidDevice;
  standin_devices_used |= 1 << index;  // CUDA would make a context here
  return device = index, has_context = true, cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, "Mock CUDA runtime (no GPU)");
  p.major = 9, p.warpSize = 32, p.multiProcessorCount = 132, p.totalGlobalMem = kMemory;
  p.maxThreadsPerBlock = 1024, p.sharedMemPerBlock = 48 << 10;
  p.maxThreadsPerMultiProcessor = 2048, p.maxBlocksPerMultiProcessor = 32;
  p.regsPerMultiprocessor = 65536;
  for (int i = 0; i < 3; ++i) p.maxGridSize[i] = i ? 65535 : INT32_MAX, p.maxThreadsDim[i] = 1024;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 1024, cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return synchronize(captured_stream); }

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = kMemory, cudaSuccess; }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, true); }
cudaError_t cudaMalloc(void** pointer, size_t size) {
  standin_devices_used |= 1 << device;
  return allocate(pointer, size, false);
}
// Freed memory stays mapped and reads as NaN, so that a use after free shows in the values.
cudaError_t cudaFree(void* pointer) {
  const std::lock_guard<std::mutex> locked(blocks_lock);
  if (pointer) memset(pointer, 0xFF, blocks.at(static_cast<char*>(pointer)).size);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  const std::lock_guard<std::mutex> locked(blocks_lock);
  const char* address = static_cast<const char*>(pointer);
  *attributes = {};
  auto block = blocks.upper_bound(address);
  if (block != blocks.begin() && (--block, address < block->first + block->second.size))
    attributes->type = block->second.pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  if (!is_captured(stream)) memmove(to, from, size);
  return standin_launch(stream);
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return new_handle(stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronize(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return new_handle(event); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return synchronize(captured_stream); }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  *reinterpret_cast<double*>(event) = std::chrono::duration<double, std::milli>(now).count();
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventElapsedTime(float* elapsed, cudaEvent_t start, cudaEvent_t end) {
  *elapsed = *reinterpret_cast<double*>(end) - *reinterpret_cast<double*>(start);
  return cudaSuccess;
}

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (captured_stream) return last_error = cudaErrorIllegalState;
  captured_stream = stream, capture_is_broken = false, ++capture_id;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  captured_stream = nullptr, *graph = nullptr;
  return capture_is_broken ? last_error = cudaErrorStreamCaptureInvalidated : new_handle(graph);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = !is_captured(stream) ? cudaStreamCaptureStatusNone
            : capture_is_broken  ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t* count) {
  if (id) *id = capture_id;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(&capture_id);
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) {
  return new_handle(graph);
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t stream) { return standin_launch(stream); }

// Kernels, as nvcc launches them

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) { return configured_stream = stream, 0; }
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  return *stream = configured_stream, cudaSuccess;
}
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) { return standin_launch(stream); }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) { return standin_launch(stream); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024, attributes->ptxVersion = attributes->binaryVersion = 90;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int, size_t, unsigned) {
  return *count = 2, cudaSuccess;
}

// The driver, which Triton calls

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_FOUND; }
CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuDeviceGetCount(int* count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGet(CUdevice* handle, int index) { return *handle = index, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) {
  return *context = has_context ? CUcontext(contexts + device) : nullptr, CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  has_context = context != nullptr;
  return device = context ? reinterpret_cast<char*>(context) - contexts : 0, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice index) {
  standin_devices_used |= 1 << index;
  return *context = CUcontext(contexts + index), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice index, unsigned* flags, int* active) {
  return *flags = 0, *active = standin_devices_used >> index & 1, CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? 9
           : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0
                                                                   : 48 << 10;
  return CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule* module, const void*) { return CUresult(new_handle(module)); }
// A function belongs to the device that loaded it.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  return *function = reinterpret_cast<CUfunction>(new int(device)), CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  return *static_cast<CUdeviceptr*>(value) = pointer, CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void**, void**) {
  if (*reinterpret_cast<int*>(function) != device) return CUDA_ERROR_INVALID_HANDLE;
  return CUresult(standin_launch(launch->hStream));
}
CUresult cuGetErrorString(CUresult error, const char** text) {
  return *text = cudaGetErrorString(cudaError_t(error)), CUDA_SUCCESS;
}

}  // extern "C"
