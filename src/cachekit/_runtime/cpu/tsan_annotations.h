// Declares to ThreadSanitizer the orderings that XLA guarantees. In other builds this does nothing.
//
// jaxlib is not instrumented, so ThreadSanitizer cannot see the synchronization inside it. Declare
// only what XLA provides: an annotation for this library's own synchronization would hide a race.

#pragma once

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace cachekit {

// Code before `AnnotateHappensBefore(tag)` is ordered before code after
// `AnnotateHappensAfter(tag)`.
#ifdef __SANITIZE_THREAD__
inline void AnnotateHappensBefore(void* tag) { __tsan_release(tag); }
inline void AnnotateHappensAfter(void* tag) { __tsan_acquire(tag); }
#else
inline void AnnotateHappensBefore(void*) {}
inline void AnnotateHappensAfter(void*) {}
#endif

// Orders a task of XLA's thread pool after `Schedule`, which copies the task's closure to the heap.
// It must be the last capture, so that its copy follows those of the others.
struct TaskOrder {
  static inline char tag;

  TaskOrder() = default;
  TaskOrder(const TaskOrder&) { AnnotateHappensBefore(&tag); }
  void BeginTask() const { AnnotateHappensAfter(&tag); }
};

// Orders a scope after the scopes with the same `tag` that have ended.
class OrderedScope {
 public:
  explicit OrderedScope(void* tag) : tag_(tag) { AnnotateHappensAfter(tag_); }
  ~OrderedScope() { AnnotateHappensBefore(tag_); }

 private:
  void* tag_;
};

}  // namespace cachekit
