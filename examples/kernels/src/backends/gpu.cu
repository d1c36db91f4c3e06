// For HIP and CUDA, whose runtimes differ here only in their prefix.
#ifdef __HIP__
#include <hip/hip_runtime.h>
#define GPU(name) hip##name
#else
#include <cuda_runtime.h>
#define GPU(name) cuda##name
#endif

#include <memory>
#include <stdexcept>

#include "backend.hpp"

namespace kernels {

static void check(GPU(Error_t) status) {
  if (status != GPU(Success)) throw std::runtime_error(GPU(GetErrorString)(status));
}

template <typename T>
static std::shared_ptr<T> upload(const std::vector<T>& items) {
  T* memory = nullptr;
  check(GPU(Malloc)(&memory, items.size() * sizeof(T)));
  std::shared_ptr<T> owner(memory, [](T* memory) { static_cast<void>(GPU(Free)(memory)); });
  check(GPU(Memcpy)(memory, items.data(), items.size() * sizeof(T), GPU(MemcpyHostToDevice)));
  return owner;
}

__global__ void each_element(const Step* first, const Step* end, Scalar* elements, size_t count) {
  const size_t index = size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) elements[index] = static_cast<Scalar>(evaluate(first, end, elements[index]));
}

void run_in_place(const Program& program, Tensor& tensor) {
  constexpr unsigned block = 256;
  const auto steps = upload(program);
  const auto elements = upload(tensor);
  const auto blocks = static_cast<unsigned>((tensor.size() + block - 1) / block);
  each_element<<<blocks, block>>>(steps.get(), steps.get() + program.size(), elements.get(), tensor.size());
  check(GPU(GetLastError)());
  check(GPU(Memcpy)(tensor.data(), elements.get(), tensor.size() * sizeof(Scalar), GPU(MemcpyDeviceToHost)));
}

}  // namespace kernels
