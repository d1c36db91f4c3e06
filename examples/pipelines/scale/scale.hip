#include <hip/hip_runtime.h>

#include <cmath>

#include "scale.hpp"

__global__ void multiply(Number* value, Number factor) { *value *= factor; }

Number scale(Number value, Number factor) {
  Number* shared;
  if (hipHostMalloc(&shared, sizeof value) != hipSuccess) return NAN;
  *shared = value;
  multiply<<<1, 1>>>(shared, factor);
  value = hipDeviceSynchronize() == hipSuccess ? *shared : NAN;
  return hipHostFree(shared) == hipSuccess ? value : NAN;
}
