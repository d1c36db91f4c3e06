#pragma once

#include <string>

namespace kernels {

// Called by the generated files before main starts.
bool register_kernel(const char* name, const char* text);

const std::string& kernel_text(const std::string& name);

}  // namespace kernels
