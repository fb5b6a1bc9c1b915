// Slices the buffers of a call into tiles, and runs the tiles in parallel.
//
// Each buffer has a leading axis of groups (see _primitive/tiles/parallel.py), and a role:
//
// - `r`, an operand or result of shape [groups, rows, ...]. Each tile gets its own rows.
// - `m`, the mask operand of shape [groups, rows]. Like `r`, but the last tile is zero-padded.
// - `s`, an operand of shape [groups, ...]. Each tile gets the value of the first group.
// - `s`, a result of shape [groups, slots, ...]. Tile i writes slot i, if that exists.
//
// A tile is the same computation on every thread, so results are bitwise independent of the number
// of threads.

#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <string_view>
#include <vector>

#include "buffers.h"
#include "tsan_annotations.h"

namespace cachekit {

// A list of byte ranges that can be passed as the operands or the results of a call.
class BufferViews {
 public:
  explicit BufferViews(size_t count) : sizes_(count), buffers_(count), pointers_(count) {}

  void Set(size_t i, char* data, size_t size) {
    sizes_[i] = size;
    buffers_[i] = {XLA_FFI_Buffer_STRUCT_SIZE, nullptr, XLA_FFI_DataType_U8, data, 1, &sizes_[i]};
    pointers_[i] = &buffers_[i];
  }

  Operands AsOperands() {
    args_ = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(sizes_.size()), nullptr, pointers_.data()};
    return Operands(xla::ffi::RemainingArgs(&args_, 0));
  }

  Results AsResults() {
    rets_ = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(sizes_.size()), nullptr, pointers_.data()};
    return Results(xla::ffi::RemainingRets(&rets_, 0));
  }

 private:
  std::vector<int64_t> sizes_;
  std::vector<XLA_FFI_Buffer> buffers_;
  std::vector<void*> pointers_;
  XLA_FFI_Args args_;
  XLA_FFI_Rets rets_;
};

struct TiledCall {
  using Callee = std::function<xla::ffi::Error(Operands, Results)>;

  size_t tile_rows;
  std::string_view operand_roles;
  std::string_view result_roles;
  Operands operands;  // The last one has the role `m`.
  Results results;

  size_t CountRows() const { return CountBytes(operands[operands.size() - 1]); }
  size_t CountTiles() const { return (CountRows() + tile_rows - 1) / tile_rows; }

  xla::ffi::Error RunTile(size_t tile_index, const Callee& callee) const try {
    size_t total_rows = CountRows();
    size_t first_row = tile_index * tile_rows;
    size_t valid_rows = std::min(tile_rows, total_rows - first_row);
    std::vector<AlignedBuffer> scratch_buffers;
    auto allocate_scratch = [&](size_t size) -> char* {
      return scratch_buffers.emplace_back(AllocateAligned(size))[0].bytes;
    };

    BufferViews tile_operands(operands.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      char* data = static_cast<char*>(operands[i]->data);
      if (operand_roles[i] == 's') {
        tile_operands.Set(i, data, CountBytes(operands[i]) / operands[i]->dims[0]);
        continue;
      }
      size_t row_bytes = CountBytes(operands[i]) / total_rows;
      data += first_row * row_bytes;
      if (valid_rows < tile_rows && row_bytes) {
        char* padded = allocate_scratch(tile_rows * row_bytes);
        PadRows(padded, data, row_bytes, valid_rows, operand_roles[i]);
        data = padded;
      }
      tile_operands.Set(i, data, tile_rows * row_bytes);
    }

    BufferViews tile_results(results.size());
    std::vector<Transfer> unpadding_transfers;
    for (size_t i = 0; i < results.size(); ++i) {
      char* data = static_cast<char*>(results[i]->data);
      // A slice is a row for the role `r`, and a slot for the role `s`.
      size_t num_slices = results[i]->dims[0] * results[i]->dims[1];
      size_t slice_bytes = CountBytes(results[i]) / num_slices;
      if (result_roles[i] == 's') {
        bool has_slot = tile_index < num_slices;
        char* slot = has_slot ? data + tile_index * slice_bytes : allocate_scratch(slice_bytes);
        tile_results.Set(i, slot, slice_bytes);
        size_t num_tiles = CountTiles();
        if (tile_index == 0 && num_tiles < num_slices && slice_bytes) {
          std::memset(data + num_tiles * slice_bytes, 0, (num_slices - num_tiles) * slice_bytes);
        }
      } else if (valid_rows == tile_rows || !slice_bytes) {
        tile_results.Set(i, data + first_row * slice_bytes, tile_rows * slice_bytes);
      } else {
        char* padded = allocate_scratch(tile_rows * slice_bytes);
        tile_results.Set(i, padded, tile_rows * slice_bytes);
        unpadding_transfers.push_back(
            {data + first_row * slice_bytes, padded, valid_rows * slice_bytes});
      }
    }

    xla::ffi::Error error = callee(tile_operands.AsOperands(), tile_results.AsResults());
    for (auto [destination, source, size] : unpadding_transfers) {
      std::memcpy(destination, source, size);
    }
    return error;
  } catch (const std::bad_alloc&) {
    return xla::ffi::Error::Internal("cachekit: out of memory while padding the last tile");
  }

 private:
  // Pads with copies of the first row, because those fail no check and take no more loop iterations
  // than the valid rows do.
  void PadRows(char* padded, const char* rows, size_t row_bytes, size_t valid_rows,
               char role) const {
    std::memcpy(padded, rows, valid_rows * row_bytes);
    for (size_t i = valid_rows; i < tile_rows; ++i) {
      if (role == 'm') {
        std::memset(padded + i * row_bytes, 0, row_bytes);
      } else {
        std::memcpy(padded + i * row_bytes, rows, row_bytes);
      }
    }
  }
};

// The calling thread runs tiles until none is left, so this returns even if no worker ever starts.
// Workers come from the caller's `pool`, which XLA's other work shares. A worker exits if every
// core is already running a tile, as when several devices or threads call at once.
inline xla::ffi::Error RunTilesInParallel(size_t num_tiles, size_t num_cores,
                                          xla::ffi::ThreadPool& pool,
                                          std::function<xla::ffi::Error(size_t)> run_tile) {
  static std::atomic<size_t> num_running_in_process{0};
  struct TileQueue {
    std::function<xla::ffi::Error(size_t)> run_tile;
    size_t num_tiles;
    size_t next_index = 0;
    size_t num_running = 0;
    xla::ffi::Error first_error;
    std::mutex mutex;
    std::condition_variable none_running;

    void RunTiles(size_t max_running_in_process) {
      std::unique_lock lock(mutex);
      while (next_index < num_tiles && first_error.success()) {
        if (++num_running_in_process > max_running_in_process) {
          --num_running_in_process;
          return;
        }
        size_t tile_index = next_index++;
        ++num_running;
        lock.unlock();
        xla::ffi::Error error = run_tile(tile_index);
        --num_running_in_process;
        lock.lock();
        if (first_error.success()) first_error = std::move(error);
        if (--num_running == 0) none_running.notify_one();
      }
    }
  };
  auto queue = std::make_shared<TileQueue>();
  queue->run_tile = std::move(run_tile);
  queue->num_tiles = num_tiles;
  for (size_t i = 1; i < std::min(num_tiles, num_cores); ++i) {
    pool.Schedule([queue, num_cores, order = TaskOrder()] {
      order.BeginTask();
      queue->RunTiles(num_cores);
    });
  }
  queue->RunTiles(SIZE_MAX);
  std::unique_lock lock(queue->mutex);
  queue->none_running.wait(lock, [&] { return queue->num_running == 0; });
  return queue->first_error;
}

}  // namespace cachekit
