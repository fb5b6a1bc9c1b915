// Accesses and copies the buffers of a call. Nothing here waits for a thread that has not started.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#include "tsan_annotations.h"
#include "xla/ffi/api/ffi.h"

namespace cachekit {

struct alignas(64) AlignedBlock {  // XLA would copy a parameter with a smaller alignment.
  char bytes[64];
};

using AlignedBuffer = std::unique_ptr<AlignedBlock[]>;

inline AlignedBuffer AllocateAligned(size_t size) {
  return AlignedBuffer(new AlignedBlock[size / sizeof(AlignedBlock) + 1]);
}

struct Transfer {
  void* destination;
  const void* source;
  size_t size;

  // A borrowed result is already at its destination.
  size_t CountBytesToCopy() const { return source == destination ? 0 : size; }
};

// A copy into new memory is dominated by page faults, which several threads can handle at once.
constexpr size_t kChunkBytes = 256 << 10;
constexpr size_t kMinParallelBytes = 4 * kChunkBytes;
constexpr int64_t kMaxCopyWorkers = 7;

// The calling thread also copies chunks, so this returns even if `pool` never runs a worker.
inline void CopyInParallel(const std::vector<Transfer>& transfers, xla::ffi::ThreadPool& pool) {
  struct ChunkQueue {
    std::vector<Transfer> chunks;
    std::atomic<size_t> next_index{0};
    std::atomic<size_t> num_finished{0};

    void CopyChunks() {
      for (size_t i = next_index++; i < chunks.size(); i = next_index++) {
        std::memcpy(chunks[i].destination, chunks[i].source, chunks[i].size);
        ++num_finished;
      }
    }
  };
  auto queue = std::make_shared<ChunkQueue>();
  for (const Transfer& transfer : transfers) {
    for (size_t offset = 0; offset < transfer.CountBytesToCopy(); offset += kChunkBytes) {
      queue->chunks.push_back({static_cast<char*>(transfer.destination) + offset,
                               static_cast<const char*>(transfer.source) + offset,
                               std::min(kChunkBytes, transfer.size - offset)});
    }
  }
  for (int64_t i = std::min(pool.num_threads() - 1, kMaxCopyWorkers); i > 0; --i) {
    pool.Schedule([queue, order = TaskOrder()] {
      order.BeginTask();
      queue->CopyChunks();
    });
  }
  queue->CopyChunks();
  while (queue->num_finished < queue->chunks.size()) std::this_thread::yield();
}

inline void CopyBuffers(const std::vector<Transfer>& transfers, xla::ffi::ThreadPool& pool) {
  size_t total_bytes = 0;
  for (const Transfer& transfer : transfers) total_bytes += transfer.CountBytesToCopy();
  if (total_bytes >= kMinParallelBytes) return CopyInParallel(transfers, pool);
  for (const Transfer& transfer : transfers) {
    if (transfer.CountBytesToCopy())
      std::memcpy(transfer.destination, transfer.source, transfer.size);
  }
}

// Unchecked access. The checked accessors of XLA's headers cost more than copying a small buffer.
struct Operands : xla::ffi::RemainingArgs {
  explicit Operands(const xla::ffi::RemainingArgs& base) : RemainingArgs(base) {}
  const XLA_FFI_Buffer* operator[](size_t i) const {
    return static_cast<XLA_FFI_Buffer*>(args()->args[offset() + i]);
  }
};

struct Results : xla::ffi::RemainingRets {
  explicit Results(const xla::ffi::RemainingRets& base) : RemainingRets(base) {}
  const XLA_FFI_Buffer* operator[](size_t i) const {
    return static_cast<XLA_FFI_Buffer*>(rets()->rets[offset() + i]);
  }
};

// A view of `operands` in which the first `order.size()` buffers are permuted by `order`.
class PermutedOperands {
 public:
  PermutedOperands(Operands operands, const std::vector<size_t>& order)
      : pointers_(operands.size()) {
    for (size_t i = 0; i < operands.size(); ++i) {
      pointers_[i] = const_cast<XLA_FFI_Buffer*>(operands[i < order.size() ? order[i] : i]);
    }
    args_ = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(operands.size()), nullptr,
             pointers_.data()};
  }

  Operands AsOperands() const { return Operands(xla::ffi::RemainingArgs(&args_, 0)); }

 private:
  std::vector<void*> pointers_;
  XLA_FFI_Args args_;
};

inline size_t CountBytes(const XLA_FFI_Buffer* buffer) {
  return xla::ffi::AnyBuffer(buffer).size_bytes();
}

inline xla::ffi::Error MakeMismatchError() {
  return xla::ffi::Error::Internal("cachekit: the callee's buffers do not match those of the call");
}

// Copies the same list of buffers on each call. Their sizes are validated on the first call.
class CopyPlan {
 public:
  xla::ffi::Error Run(Operands sources, Results destinations, size_t count,
                      xla::ffi::ThreadPool& pool) {
    for (size_t i = transfers_.size(); i < count; ++i) {
      if (i >= sources.size() || i >= destinations.size() ||
          CountBytes(sources[i]) != CountBytes(destinations[i])) {
        return MakeMismatchError();
      }
      transfers_.push_back({nullptr, nullptr, CountBytes(sources[i])});
    }
    for (size_t i = 0; i < count; ++i) {
      transfers_[i].destination = destinations[i]->data;
      transfers_[i].source = sources[i]->data;
    }
    CopyBuffers(transfers_, pool);
    return xla::ffi::Error::Success();
  }

 private:
  std::vector<Transfer> transfers_;
};

}  // namespace cachekit
