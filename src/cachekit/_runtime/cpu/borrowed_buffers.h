// Decides which large operands and results a loop borrows (accesses in place), and which it copies.
//
// A loop is bound to the addresses that it was launched with, and a launch is expensive, mostly in
// page faults. So a buffer with a stable address, like the weights in a scan, is borrowed. One
// whose address changes between calls, like the weights of successive layers, is copied to or from
// a buffer that the loop owns, unless a new launch is cheaper. An address that recurs, as those of
// an allocator do, gets a loop of its own once the copies have cost several launches.
//
// These choices affect only time and memory. A loop runs a call only if `CanRun` accepts it.

#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "buffers.h"

namespace cachekit {

// The cost of a launch, as a number of bytes copied: a fixed part, and the scratch memory's faults.
constexpr size_t kFixedLaunchCostBytes = 8 << 20;
constexpr size_t kLaunchCostPerScratchByte = 4;
// An optional launch needs this many times its cost in avoidable copies, so a wrong one costs
// little.
constexpr size_t kOptionalLaunchCostFactor = 4;
constexpr size_t kMinCallsUntilStable = 8;
// Two for alternating addresses, and one that copies.
constexpr size_t kMaxIdleLoopsPerProgram = 3;
// A process that has imported JAX holds ten times this.
constexpr size_t kNegligibleBytes = 16 << 20;

// The large operands of a call, followed by its large results.
using LargeBuffers = std::vector<const XLA_FFI_Buffer*>;
// For each large buffer, the address at which it is borrowed, or null if it is copied.
using BorrowedAddresses = std::vector<void*>;

inline bool CanRun(const BorrowedAddresses& borrowed, const LargeBuffers& buffers) {
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (borrowed[i] && borrowed[i] != buffers[i]->data) return false;
  }
  return true;
}

inline size_t CountCopiedBytes(const BorrowedAddresses& borrowed, const LargeBuffers& buffers) {
  size_t total_bytes = 0;
  for (size_t i = 0; i < buffers.size(); ++i)
    total_bytes += borrowed[i] ? 0 : CountBytes(buffers[i]);
  return total_bytes;
}

// The state of one program. `RecordCall` comes first for each call.
class BorrowingPolicy {
 public:
  void SetScratchBytes(size_t scratch_bytes) { scratch_bytes_ = scratch_bytes; }

  void RecordCall(const LargeBuffers& buffers) {
    histories_.resize(buffers.size());
    // Each loop owns its scratch memory. Further loops may use about as much as a copy would.
    size_t budget_bytes = kNegligibleBytes;
    for (size_t i = 0; i < buffers.size(); ++i) {
      AddressHistory& history = histories_[i];
      void* address = buffers[i]->data;
      history.size = CountBytes(buffers[i]);
      history.is_recurring = address == history.address || address == history.previous_address;
      if (history.address && history.address != address) {
        history.previous_address = history.address;
        history.calls_until_stable = std::max(kMinCallsUntilStable, GetLaunchCost() / history.size);
      } else if (history.calls_until_stable) {
        --history.calls_until_stable;
      }
      history.address = address;
      budget_bytes += history.size;
    }
    max_idle_loops_ = std::min(kMaxIdleLoopsPerProgram, 1 + budget_bytes / (scratch_bytes_ + 1));
  }

  // Returns whether to launch a loop, although an idle one can run the call with `copied_bytes`.
  bool ShouldLaunch(size_t copied_bytes) {
    if (!copied_bytes || copied_bytes > GetLaunchCost()) return copied_bytes > 0;
    size_t unavoidable_bytes = 0;
    for (const AddressHistory& history : histories_) {
      unavoidable_bytes += IsPredictable(history) ? 0 : history.size;
    }
    avoidable_bytes_ += copied_bytes - std::min(copied_bytes, unavoidable_bytes);
    return avoidable_bytes_ > kOptionalLaunchCostFactor * GetLaunchCost();
  }

  // Returns what a new loop borrows. It `is_optional` if an idle loop could have run the call.
  BorrowedAddresses SelectBorrowed(const LargeBuffers& buffers, bool is_optional) {
    avoidable_bytes_ = 0;
    BorrowedAddresses borrowed;
    for (const AddressHistory& history : histories_) {
      bool should_borrow = is_optional ? IsPredictable(history) : !history.calls_until_stable;
      borrowed.push_back(should_borrow ? history.address : nullptr);
    }
    if (CountCopiedBytes(borrowed, buffers) > GetLaunchCost()) {
      for (size_t i = 0; i < buffers.size(); ++i) borrowed[i] = buffers[i]->data;
    }
    return borrowed;
  }

  size_t max_idle_loops() const { return max_idle_loops_; }

 private:
  struct AddressHistory {
    void* address = nullptr;
    void* previous_address = nullptr;  // The latest one that differs from `address`.
    size_t size = 0;
    size_t calls_until_stable = 0;
    bool is_recurring = false;
  };

  size_t GetLaunchCost() const {
    return kFixedLaunchCostBytes + kLaunchCostPerScratchByte * scratch_bytes_;
  }

  bool IsPredictable(const AddressHistory& history) const {
    return !history.calls_until_stable || (history.is_recurring && max_idle_loops_ > 1);
  }

  std::vector<AddressHistory> histories_;
  size_t scratch_bytes_ = 0;
  size_t max_idle_loops_ = 1;
  size_t avoidable_bytes_ = 0;  // Copied since the last launch.
};

// The parameters of a loop: the borrowed addresses, and owned buffers for the other large buffers.
class LaunchParameters {
 public:
  LaunchParameters(BorrowedAddresses borrowed, const LargeBuffers& buffers)
      : borrowed_(borrowed), addresses_(std::move(borrowed)) {
    for (size_t i = 0; i < addresses_.size(); ++i) {
      if (addresses_[i]) continue;
      owned_buffers_.push_back(AllocateAligned(CountBytes(buffers[i])));
      addresses_[i] = owned_buffers_.back().get();
    }
  }

  const BorrowedAddresses& borrowed() const { return borrowed_; }
  void* const* addresses() const { return addresses_.data(); }

  void FillOwnedOperands(const LargeBuffers& buffers, size_t num_operands,
                         xla::ffi::ThreadPool& pool) {
    std::vector<Transfer> transfers;
    for (size_t i = 0; i < num_operands; ++i) {
      const XLA_FFI_Buffer* operand = buffers[i];
      if (!borrowed_[i]) transfers.push_back({addresses_[i], operand->data, CountBytes(operand)});
    }
    CopyBuffers(transfers, pool);
  }

 private:
  BorrowedAddresses borrowed_;
  std::vector<void*> addresses_;
  std::vector<AlignedBuffer> owned_buffers_;
};

}  // namespace cachekit
