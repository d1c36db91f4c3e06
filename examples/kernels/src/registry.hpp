#pragma once

#include <string>

namespace kernels {

// Called by the generated files before main starts. A text is not read until it is asked for.
bool register_kernel(const char* name, const char* text);

std::string kernel_text(const std::string& name);

}  // namespace kernels
