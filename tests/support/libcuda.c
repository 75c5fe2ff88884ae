// A CUDA driver that runs nothing. It refuses what the real one refuses, and hands each launch to `on_launch`.
// A device's number is its compute capability, such as 90.

#include <cuda.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_SHARED_BYTES = 48 << 10, MAX_THREADS = 1024, MAX_GRID_X = 0x7FFFFFFF, MAX_GRID_YZ = 0xFFFF };

// Set by the test.
int shared_limit;
CUdeviceptr first_device_address;
void (*on_launch)(const unsigned *grid, unsigned threads, unsigned shared_bytes, void **params);

struct CUfunc_st {
  int shared_limit;  // more than the default must be asked for
};

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_INVALID_VALUE ? "invalid argument" : "not supported by the mock driver";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)&shared_limit;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) {
  *device = number;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = device / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = device % 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = shared_limit; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = (CUmodule)image;
  return memcmp(image, "\177ELF", 4) ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = malloc(sizeof **function);
  (*function)->shared_limit = DEFAULT_SHARED_BYTES;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? MAX_THREADS : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > shared_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  function->shared_limit = value;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  *(CUdeviceptr *)value = address;
  return address < first_device_address ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **params, void **extra) {
  unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  unsigned threads = config->blockDimX * config->blockDimY * config->blockDimZ;
  if (!grid[0] || !grid[1] || !grid[2] || grid[0] > MAX_GRID_X || grid[1] > MAX_GRID_YZ || grid[2] > MAX_GRID_YZ ||
      threads > MAX_THREADS || config->sharedMemBytes > (unsigned)function->shared_limit) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  on_launch(grid, threads, config->sharedMemBytes, params);
  return CUDA_SUCCESS;
}

// Linked by Triton or by Inductor's wrappers, and not needed for a launch of ours.
#define UNSUPPORTED(name) CUresult unsupported_##name(void) __asm__(#name); \
  CUresult unsupported_##name(void) { return CUDA_ERROR_NOT_SUPPORTED; }
UNSUPPORTED(cuCtxGetDevice)
UNSUPPORTED(cuCtxGetLimit)
UNSUPPORTED(cuCtxSetCurrent)
UNSUPPORTED(cuCtxSetLimit)
UNSUPPORTED(cuDevicePrimaryCtxRetain)
UNSUPPORTED(cuDriverGetVersion)
UNSUPPORTED(cuLaunchKernel)
UNSUPPORTED(cuModuleLoad)
UNSUPPORTED(cuModuleUnload)
UNSUPPORTED(cuStreamIsCapturing)
