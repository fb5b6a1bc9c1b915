// Starts threads with as much stack as XLA's own.

#pragma once

#include <pthread.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <system_error>

namespace cachekit {

// The stack size of XLA's threads, which OpenBLAS needs. A thread's default is 2 MiB under
// `ulimit -s unlimited`, and 512 KiB on macOS.
constexpr size_t kMinStackBytes = 8 << 20;

inline void StartDetachedThread(std::function<void()> function) {
  using Task = std::function<void()>;
  auto task = std::make_unique<Task>(std::move(function));
  auto run_task = [](void* task) -> void* {
    (*std::unique_ptr<Task>(static_cast<Task*>(task)))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  size_t default_bytes = 0;
  pthread_attr_getstacksize(&attributes, &default_bytes);
  pthread_attr_setstacksize(&attributes, std::max(default_bytes, kMinStackBytes));
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_t thread;
  int error = pthread_create(&thread, &attributes, run_task, task.get());
  pthread_attr_destroy(&attributes);
  if (error) throw std::system_error(error, std::generic_category());
  task.release();
}

}  // namespace cachekit
