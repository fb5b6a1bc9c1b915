// Keeps a copy of a loop's invariant operands, to detect a call that passes other values.

#pragma once

#include <cstddef>
#include <cstring>
#include <string>
#include <vector>

#include "buffers.h"

namespace cachekit {

class InvariantOperands {
 public:
  // Copies the operands that start at `first_index` to `destinations`, and saves their bytes.
  xla::ffi::Error Load(Operands operands, size_t first_index, Results destinations) {
    first_index_ = first_index;
    saved_bytes_.resize(destinations.size());
    for (size_t i = 0; i < destinations.size(); ++i) {
      size_t size = CountBytes(destinations[i]);
      size_t index = first_index + i;
      if (index >= operands.size() || CountBytes(operands[index]) != size) {
        return MakeMismatchError();
      }
      if (!size) continue;
      saved_bytes_[i].assign(static_cast<const char*>(operands[index]->data), size);
      std::memcpy(destinations[i]->data, saved_bytes_[i].data(), size);
    }
    return xla::ffi::Error::Success();
  }

  bool Matches(Operands operands) const {
    for (size_t i = 0; i < saved_bytes_.size(); ++i) {
      const std::string& saved = saved_bytes_[i];
      if (saved.empty()) continue;
      if (std::memcmp(operands[first_index_ + i]->data, saved.data(), saved.size())) return false;
    }
    return true;
  }

 private:
  size_t first_index_ = 0;
  std::vector<std::string> saved_bytes_;
};

}  // namespace cachekit
