#include "registry.hpp"

#include <map>
#include <stdexcept>

namespace kernels {

static std::map<std::string, const char*>& texts() {
  static std::map<std::string, const char*> all;
  return all;
}

bool register_kernel(const char* name, const char* text) { return texts().emplace(name, text).second; }

std::string kernel_text(const std::string& name) {
  const auto found = texts().find(name);
  if (found == texts().end()) throw std::invalid_argument("no kernel is called " + name);
  return found->second;
}

}  // namespace kernels
