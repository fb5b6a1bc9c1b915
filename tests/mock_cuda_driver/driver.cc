// Mocks NVIDIA's driver and libraries, and reports H100 GPUs.
//
// Device memory is host memory. Copies and fills run synchronously, so every stream is always
// idle. Kernels and CUDA graphs are logged, and do nothing. A function that is not defined
// here succeeds and does nothing: see __init__.py. Any thread may call any function.

#include <cuda.h>
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <string>
#include <utility>

// The header leaves these opaque.
struct CUctx_st {
  CUdevice device;
};
struct CUmod_st {
  std::string image;  // Empty if its format is not one that names its kernels in plain text.
};
struct CUfunc_st {
  std::string name;
};

namespace {

constexpr int kMaxDevices = 8;
constexpr size_t kMemoryBytes = size_t{8} << 30;
constexpr size_t kPageBytes = 2 << 20;

const std::map<int, int> kH100Attributes = {
    {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
    {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
    {CU_DEVICE_ATTRIBUTE_CLOCK_RATE, 1'980'000},
    {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, 2'619'000},
    {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 5120},
    {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20},
    {CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY, 64 << 10},
    {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y, 1024},
    {CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z, 64},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, 0x7fffffff},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 0xffff},
    {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 0xffff},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK, 64 << 10},
    {CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR, 64 << 10},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10},
    {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 228 << 10},
    {CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK, 1 << 10},
    {CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1},
    {CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1},
    {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1},
};

CUctx_st contexts[kMaxDevices];
thread_local CUcontext current_context;

CUdevice GetCurrentDevice() { return current_context ? current_context->device : 0; }

std::mutex log_mutex;
std::string* log_lines;  // Null unless the log is started.

template <typename... Values>
void AppendLog(const char* format, Values... values) {
  std::lock_guard lock(log_mutex);
  if (log_lines == nullptr) return;
  char line[1024];
  snprintf(line, sizeof line, format, values...);
  *log_lines += std::to_string(GetCurrentDevice()) + " " + line + "\n";
}

template <typename Value, typename Source>
CUresult SetOutput(Value* out, Source value) {
  if (out != nullptr) *out = static_cast<Value>(value);
  return CUDA_SUCCESS;
}

// A handle only has to differ from null and from all others.
template <typename Handle>
CUresult CreateHandle(Handle* out) {
  static std::atomic<uintptr_t> last{1 << 16};
  return SetOutput(out, reinterpret_cast<Handle>(last += 64));
}

// The pages cost nothing until they are touched, so they are never unmapped.
template <typename Pointer>
CUresult AllocateMemory(Pointer* out, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* start = mmap(nullptr, bytes + kPageBytes, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  return SetOutput(out, (Pointer)((reinterpret_cast<uintptr_t>(start) | (kPageBytes - 1)) + 1));
}

template <typename Destination, typename Source>
CUresult CopyMemory(const char* operation, Destination destination, Source source, size_t bytes) {
  AppendLog("%s %zu", operation, bytes);
  memmove((void*)destination, (const void*)source, bytes);
  return CUDA_SUCCESS;
}

template <typename Element>
CUresult FillMemory(CUdeviceptr start, Element value, size_t count) {
  AppendLog("fill %zu", count * sizeof value);
  std::fill_n(reinterpret_cast<Element*>(start), count, value);
  return CUDA_SUCCESS;
}

CUresult LogLaunch(CUfunction kernel, const CUlaunchConfig& config) {
  std::string attributes;
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    // Each attribute value starts with a number, such as the width of a cluster.
    attributes += " attribute " + std::to_string(config.attrs[i].id) + "=" +
                  std::to_string(config.attrs[i].value.clusterDim.x);
  }
  AppendLog("kernel %s grid %u,%u,%u block %u,%u,%u shared %u%s", kernel->name.c_str(),
            config.gridDimX, config.gridDimY, config.gridDimZ, config.blockDimX, config.blockDimY,
            config.blockDimZ, config.sharedMemBytes, attributes.c_str());
  return CUDA_SUCCESS;
}

// A CUBIN is an ELF file that ends with its tables, and PTX is text.
CUresult LoadModule(CUmodule* module, const void* image) {
  auto* bytes = static_cast<const char*>(image);
  auto* elf = static_cast<const Elf64_Ehdr*>(image);
  size_t size = strncmp(bytes, "//", 2) == 0 ? strlen(bytes) : 0;
  if (strncmp(bytes, ELFMAG, SELFMAG) == 0) {
    size = std::max(elf->e_shoff + elf->e_shnum * elf->e_shentsize,
                    elf->e_phoff + elf->e_phnum * elf->e_phentsize);
  }
  return SetOutput(module, new CUmod_st{std::string(bytes, size)});
}

}  // namespace

extern "C" {

// The log, for `record_driver_calls` in __init__.py.

void mock_start_log() {
  std::lock_guard lock(log_mutex);
  log_lines = new std::string;
}

const char* mock_end_log() {
  std::lock_guard lock(log_mutex);
  return std::exchange(log_lines, nullptr)->c_str();
}

// Devices and contexts.

CUresult cuDriverGetVersion(int* version) { return SetOutput(version, CUDA_VERSION); }
CUresult cuGetErrorName(CUresult error, const char** name) {
  return SetOutput(name, error == CUDA_ERROR_NOT_FOUND ? "CUDA_ERROR_NOT_FOUND" : "MOCK_ERROR");
}
CUresult cuGetErrorString(CUresult error, const char** text) { return cuGetErrorName(error, text); }

CUresult cuDeviceGetCount(int* count) {
  const char* requested_count = getenv("MOCK_DEVICE_COUNT");
  return SetOutput(count, requested_count ? std::min(atoi(requested_count), kMaxDevices) : 1);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return SetOutput(device, ordinal); }

CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  snprintf(name, size, "NVIDIA H100 80GB HBM3");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  snprintf(id, size, "0000:%02x:00.0", device + 1);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  auto entry = kH100Attributes.find(attribute);
  return SetOutput(value, entry == kH100Attributes.end() ? 0 : entry->second);
}

CUresult cuDeviceCanAccessPeer(int* can_access, CUdevice, CUdevice) {
  return SetOutput(can_access, 0);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  SetOutput(flags, 0);
  return SetOutput(is_active, 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  contexts[device].device = device;
  return SetOutput(context, &contexts[device]);
}

CUresult cuCtxSetCurrent(CUcontext context) { return SetOutput(&current_context, context); }
CUresult cuCtxGetCurrent(CUcontext* context) { return SetOutput(context, current_context); }
CUresult cuCtxGetDevice(CUdevice* device) { return SetOutput(device, GetCurrentDevice()); }

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  SetOutput(least, 0);
  return SetOutput(greatest, -1);
}

// Memory.

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return SetOutput(bytes, kMemoryBytes); }

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  SetOutput(free, kMemoryBytes);
  return SetOutput(total, kMemoryBytes);
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t bytes) { return AllocateMemory(start, bytes); }
CUresult cuMemHostAlloc(void** start, size_t bytes, unsigned) {
  return AllocateMemory(start, bytes);
}
CUresult cuMemAllocAsync(CUdeviceptr* start, size_t bytes, CUstream) {
  return AllocateMemory(start, bytes);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* start, size_t bytes, CUmemoryPool, CUstream) {
  return AllocateMemory(start, bytes);
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return AllocateMemory(start, bytes);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t, const CUmemAllocationProp*,
                     unsigned long long) {
  return CreateHandle(reinterpret_cast<void**>(handle));
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return SetOutput(bytes, kPageBytes);
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr) {
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) {
    return SetOutput(static_cast<CUcontext*>(value), current_context);
  }
  bool is_type = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  return SetOutput(static_cast<int*>(value), is_type ? CU_MEMORYTYPE_DEVICE : 0);
}

// Copies and fills.

CUresult cuMemcpyHtoD(CUdeviceptr destination, const void* source, size_t bytes) {
  return CopyMemory("upload", destination, source, bytes);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void* source, size_t bytes, CUstream) {
  return CopyMemory("upload", destination, source, bytes);
}

CUresult cuMemcpyDtoH(void* destination, CUdeviceptr source, size_t bytes) {
  return CopyMemory("download", destination, source, bytes);
}

CUresult cuMemcpyDtoHAsync(void* destination, CUdeviceptr source, size_t bytes, CUstream) {
  CopyMemory("download", destination, source, bytes);
  // A single byte is the condition of a loop or a branch, which no kernel has written. It is true
  // on alternate reads, so that a loop runs its body and also terminates.
  thread_local bool condition = false;
  if (bytes == 1) *static_cast<bool*>(destination) = condition = !condition;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoD(CUdeviceptr destination, CUdeviceptr source, size_t bytes) {
  return CopyMemory("copy", destination, source, bytes);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream) {
  return CopyMemory("copy", destination, source, bytes);
}

CUresult cuMemcpyAsync(CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream) {
  return CopyMemory("copy", destination, source, bytes);
}

CUresult cuMemsetD8(CUdeviceptr start, unsigned char value, size_t count) {
  return FillMemory(start, value, count);
}
CUresult cuMemsetD32(CUdeviceptr start, unsigned value, size_t count) {
  return FillMemory(start, value, count);
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char value, size_t count, CUstream) {
  return FillMemory(start, value, count);
}

CUresult cuMemsetD32Async(CUdeviceptr start, unsigned value, size_t count, CUstream) {
  return FillMemory(start, value, count);
}

// Streams and events.

CUresult cuStreamCreate(CUstream* stream, unsigned) { return CreateHandle(stream); }
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
  return CreateHandle(stream);
}
CUresult cuEventCreate(CUevent* event, unsigned) { return CreateHandle(event); }

CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* argument) {
  function(argument);
  return CUDA_SUCCESS;
}

// The autotuner picks the kernel with the shortest time. All times are equal, unless
// MOCK_TIMING_SEED is set. Two processes then disagree, as two real machines do.
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  static const char* seed = getenv("MOCK_TIMING_SEED");
  thread_local std::mt19937 generator(seed ? atoi(seed) : 0);
  return SetOutput(milliseconds,
                   seed ? std::uniform_real_distribution(0.01, 1.0)(generator) : 0.01);
}

// Modules and kernels.

CUresult cuModuleLoadData(CUmodule* module, const void* image) { return LoadModule(module, image); }

CUresult cuModuleLoadFatBinary(CUmodule* module, const void* image) {
  return LoadModule(module, image);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return LoadModule(module, image);
}

CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name) {
  if (!module->image.empty() && module->image.find(name) == std::string::npos) {
    return CUDA_ERROR_NOT_FOUND;
  }
  return SetOutput(kernel, new CUfunc_st{name});
}

// The sizes in a module are not read, so each of its constants gets a generous allocation.
CUresult cuModuleGetGlobal(CUdeviceptr* start, size_t* bytes, CUmodule, const char*) {
  constexpr size_t kGlobalBytes = 64 << 20;
  SetOutput(bytes, kGlobalBytes);
  return AllocateMemory(start, kGlobalBytes);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return SetOutput(value, 1024);
  return SetOutput(value, attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction, int, size_t) {
  return SetOutput(blocks, 1);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction, int, size_t,
                                                              unsigned) {
  return SetOutput(blocks, 1);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream, void**, void**) {
  return LogLaunch(kernel, {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes});
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
  return LogLaunch(kernel, *config);
}

// CUDA graphs. XLA builds and updates them as usual, but they keep none of their nodes.

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return CreateHandle(graph); }
CUresult cuStreamEndCapture(CUstream, CUgraph* graph) {
  return *graph ? CUDA_SUCCESS : CreateHandle(graph);
}

CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return SetOutput(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

// XLA rejects a captured graph that is empty.
CUresult cuGraphGetNodes(CUgraph, CUgraphNode* nodes, size_t* count) {
  if (*count > 0) CreateHandle(nodes);
  return SetOutput(count, 1);
}

CUresult cuGraphGetRootNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  return cuGraphGetNodes(graph, nodes, count);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph, unsigned long long) {
  return CreateHandle(executable);
}

CUresult cuGraphLaunch(CUgraphExec, CUstream) {
  AppendLog("%s", "graph");
  return CUDA_SUCCESS;
}

// The CUDA runtime and the libraries. Their headers are not needed: zero is success in all of them,
// and a function may leave out the trailing parameters that it does not read.

int cudaRuntimeGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaDriverGetVersion(int* version) { return cuDriverGetVersion(version); }
int cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
int cudaGetDevice(int* device) { return cuCtxGetDevice(device); }
int cudaMemcpyAsync(void* destination, void* source, size_t bytes) {
  return CopyMemory("copy", destination, source, bytes);
}
int cudaGetFuncBySymbol(CUfunction* kernel) { return SetOutput(kernel, new CUfunc_st{"built-in"}); }
void* __cudaRegisterFatBinary() { return new char; }

const char* cudaGetErrorName() { return "MOCK_ERROR"; }
const char* cudaGetErrorString() { return cudaGetErrorName(); }
const char* cudnnGetErrorString() { return cudaGetErrorName(); }
const char* nvmlErrorString() { return cudaGetErrorName(); }

// Property 0 is the major version. The minor one is high enough for any check.
int cublasGetProperty(int property, int* value) { return SetOutput(value, property ? 99 : 13); }
int cublasLtGetProperty(int property, int* value) { return cublasGetProperty(property, value); }
int cudnnGetProperty(int property, int* value) { return SetOutput(value, property ? 99 : 9); }
size_t cublasLtGetVersion() { return 13'99'99; }
size_t cudnnGetVersion() { return 9'99'99; }
size_t cudnnGetCudartVersion() { return CUDA_VERSION; }
int cublasGetVersion_v2(void*, int* version) { return SetOutput(version, cublasLtGetVersion()); }

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  snprintf(version, size, "590.0.0");
  return 0;
}

int nvmlDeviceGetCurrPcieLinkGeneration(void*, unsigned* value) { return SetOutput(value, 5); }
int nvmlDeviceGetCurrPcieLinkWidth(void*, unsigned* lanes) { return SetOutput(lanes, 16); }

int cublasCreate_v2(void** handle) { return CreateHandle(handle); }
int cublasLtCreate(void** handle) { return CreateHandle(handle); }
int cublasLtMatmulDescCreate(void** handle) { return CreateHandle(handle); }
int cublasLtMatmulPreferenceCreate(void** handle) { return CreateHandle(handle); }
int cublasLtMatrixLayoutCreate(void** handle) { return CreateHandle(handle); }
int cudnnCreate(void** handle) { return CreateHandle(handle); }
int cusolverDnCreate(void** handle) { return CreateHandle(handle); }

// No cuDNN kernel is available, so the autotuner skips them.
int cudnnBackendCreateDescriptor() { return 3000; }  // CUDNN_STATUS_NOT_SUPPORTED

// Returns one algorithm, which needs no workspace.
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                   void* results, int* count) {
  constexpr size_t kResultBytes = 96;
  memset(results, 0, kResultBytes);
  return SetOutput(count, 1);
}

// Each attribute of that algorithm is zero.
int cublasLtMatmulAlgoConfigGetAttribute(void*, int, void* value, size_t bytes, size_t* written) {
  if (value != nullptr) memset(value, 0, bytes);
  return SetOutput(written, bytes);
}

int cublasLtMatmulAlgoCapGetAttribute(void*, int, void* value, size_t bytes, size_t* written) {
  return cublasLtMatmulAlgoConfigGetAttribute(nullptr, 0, value, bytes, written);
}

int cublasLtMatmul() {
  AppendLog("%s", "kernel cublasLtMatmul");
  return 0;
}

}  // extern "C"
