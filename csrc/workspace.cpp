#include "workspace.h"

namespace tokenmill {

void* Workspace::scratch(size_t bytes) {
  if (scratch_.size() < bytes + kCacheLine) scratch_ = std::vector<uint8_t>(bytes + kCacheLine);
  return scratch_.data() + (-reinterpret_cast<uintptr_t>(scratch_.data()) & (kCacheLine - 1));
}

}  // namespace tokenmill
