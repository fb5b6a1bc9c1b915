// The native CPU boundary: XLA FFI handlers through which one program calls another.
//
// Launching an XLA program needs Python and costs far more than a call should. So the callee is
// compiled as a persistent loop (see persistent_loop.py), which is launched once for many calls:
//
//     while cachekit_next(loop):                  the loop is idle here until the next call
//         cachekit_store(loop, f(cachekit_load(loop), borrowed...))
//
// `cachekit_call` in the caller takes an idle loop, or launches one, and waits for the results.
// Small operands and results are copied. Large ones are parameters of the launch, so that they can
// be borrowed (see borrowed_buffers.h).
//
// A callee that does much work on loop-invariant operands has two nested loops. The inner one ends
// when a call passes other values for those operands (see invariant_operands.h):
//
//     while cachekit_next(loop):
//         hoisted = g(cachekit_hold(loop))
//         while cachekit_next(loop): ...
//
// `cachekit_tiles` makes one such call for each tile of a batch, on several threads (see tiles.h).
//
// Threading contract
// - One mutex guards all shared state. It is never held while XLA or Python runs.
// - A loop runs one call at a time. Concurrent callers each get a loop.
// - An idle loop is a pending future, and occupies no thread of any pool. Fulfilling the promise
//   runs the loop's body on the fulfilling thread, so most calls never leave the caller's thread.
// - A caller blocks until its call is done. That cannot deadlock, because the callee runs on a
//   client with its own threads (see _compiler/cpu.py).
// - Each loop has a launcher thread, which blocks in Python's `_launch_loop` until the loop ends.
//   It is the only thread here that takes the GIL.
// - A reaper thread ends loops that stay idle, to free their memory. It sleeps if there is no loop.
// - A forked child has none of these threads, and must not call anything here.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "borrowed_buffers.h"
#include "buffers.h"
#include "invariant_operands.h"
#include "threads.h"
#include "tiles.h"
#include "tsan_annotations.h"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using namespace cachekit;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Lock = std::unique_lock<std::mutex>;

namespace {

// A device of XLA's CPU client runs at most 32 programs at once, and an idle loop counts as one.
constexpr size_t kMaxLoopsPerDevice = 30;
// An idle loop ends after one to two periods.
constexpr auto kReaperPeriod = 500ms;
// Waking a sleeping thread takes tens of microseconds, so a caller spins this long before it
// blocks.
constexpr auto kSpinDuration = 200us;

struct Loop;
using Loops = std::vector<std::shared_ptr<Loop>>;

// The operands of a call are the copied ones, the borrowable ones, the invariant ones and tokens.
struct Program {
  std::string name;
  size_t num_copied;
  size_t num_borrowed;
  std::vector<size_t> operand_order;  // For each operand of a call, its index in the jaxpr.
  std::vector<size_t> borrowed_result_indices;
  BorrowingPolicy borrowing_policy;
  Loops idle_loops;  // Least recently used first.
};

// Lives on the caller's stack until `is_done`.
struct Call {
  Operands operands;
  Results results;
  std::string error;
  std::atomic<bool> is_done{false};
};

struct Loop : std::enable_shared_from_this<Loop> {
  std::shared_ptr<Program> program;
  std::optional<LaunchParameters> parameters;
  CopyPlan load_plan;
  CopyPlan store_plan;
  InvariantOperands invariant_operands;
  size_t* device_loop_count = nullptr;  // Set by `cachekit_record_launch`.
  bool is_reusable = false;
  std::string launch_error;

  Call* call = nullptr;
  bool has_stored_results = false;  // The body has written the results of `call`.
  std::condition_variable call_done;

  // While idle: the result buffer of `cachekit_next`, and the promise that it has been written.
  bool* should_continue = nullptr;
  std::optional<ffi::Promise> promise;
  bool is_marked_for_reaping = false;  // The reaper thread has seen it idle.
};

using LaunchCallback = void (*)(const char* name, Loop* loop, void* const* parameter_addresses);

struct SharedState {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Program>, std::less<>> programs;
  std::map<std::string, std::string, std::less<>> aliases;  // See _compiler/bindings.py.
  std::map<size_t, size_t> loop_counts_by_device;
  size_t num_loops = 0;
  bool is_closed = false;
  std::condition_variable first_loop_launched;
  std::condition_variable loop_ended;
  LaunchCallback launch_callback = nullptr;
  size_t num_cores = 1;
};

// Never destroyed, because threads may use it while the process exits.
SharedState& shared = *new SharedState;

// Resumes a loop that has been removed from `idle_loops`. The mutex must not be held.
void ResumeLoop(Loop& loop, bool should_continue) {
  ffi::Promise promise = *std::exchange(loop.promise, std::nullopt);
  *loop.should_continue = should_continue;
  AnnotateHappensBefore(&loop);
  promise.SetAvailable();
}

// Ends the idle loops that satisfy `should_end`, which sees each program's loops oldest first.
template <typename Predicate>
void EndIdleLoops(Lock& lock, Predicate should_end) {
  Loops loops_to_end;
  for (auto& [name, program] : shared.programs) {
    for (auto& loop : std::exchange(program->idle_loops, {})) {
      Loops& destination = should_end(*loop) ? loops_to_end : program->idle_loops;
      destination.push_back(std::move(loop));
    }
  }
  lock.unlock();
  for (auto& loop : loops_to_end) ResumeLoop(*loop, false);
  loops_to_end.clear();
  lock.lock();
}

// Wakes the caller, and releases `lock`.
void FinishCall(Loop& loop, Lock& lock) {
  std::exchange(loop.call, nullptr)->is_done.store(true, std::memory_order_release);
  lock.unlock();
  loop.call_done.notify_all();
}

void RunReaperThread() {
  Lock lock(shared.mutex);
  for (;;) {
    shared.first_loop_launched.wait(lock, [] { return shared.num_loops > 0; });
    lock.unlock();
    std::this_thread::sleep_for(kReaperPeriod);
    lock.lock();
    EndIdleLoops(lock, [](Loop& loop) { return std::exchange(loop.is_marked_for_reaping, true); });
  }
}

void RunLauncherThread(std::shared_ptr<Loop> loop) {
  shared.launch_callback(loop->program->name.c_str(), loop.get(), loop->parameters->addresses());
  AnnotateHappensAfter(loop.get());
  Lock lock(shared.mutex);
  --shared.num_loops;
  if (loop->device_loop_count) --*loop->device_loop_count;
  shared.loop_ended.notify_all();
  if (loop->call) {
    loop->call->error = loop->launch_error.empty() ? "cachekit: the callee ended during a call"
                                                   : loop->launch_error;
    FinishCall(*loop, lock);
  }
}

// Handlers that the caller runs.

// The state of one call in a loaded caller. Its reference keeps `program` registered.
struct CallSite {
  static inline ffi::TypeId id = {};
  std::shared_ptr<Program> program;
  bool needs_permutation;  // The operands are in the jaxpr's order, and the program's differs.
};

ffi::ErrorOr<std::unique_ptr<CallSite>> InstantiateCallSite(ffi::Dictionary attributes) {
  auto attribute = attributes.get<std::string_view>("program");
  if (attribute.has_error()) return ffi::Unexpected(attribute.error());
  std::string_view name = *attribute;
  // An alias that starts with "@" passes its operands in the order of the jaxpr. See bindings.py.
  bool is_in_jaxpr_order = name.substr(0, 1) == "@";
  Lock lock(shared.mutex);
  if (auto alias = shared.aliases.find(name); alias != shared.aliases.end()) name = alias->second;
  auto entry = shared.programs.find(name);
  if (entry == shared.programs.end()) {
    return ffi::Unexpected(ffi::Error(ffi::ErrorCode::kNotFound,
                                      "cachekit: this process has not loaded the subfunction " +
                                          std::string(name) + ". Lower its caller here first."));
  }
  auto& order = entry->second->operand_order;
  bool needs_permutation = is_in_jaxpr_order && !std::is_sorted(order.begin(), order.end());
  auto site = std::make_unique<CallSite>(CallSite{entry->second, needs_permutation});
  AnnotateHappensBefore(site.get());
  return site;
}

// Returns the idle loop that can run the call with the least copying, and of those the newest.
Loops::iterator FindIdleLoop(Loops& idle_loops, const LargeBuffers& buffers) {
  auto best = idle_loops.end();
  size_t min_copied_bytes = SIZE_MAX;
  for (auto it = idle_loops.begin(); it != idle_loops.end(); ++it) {
    const BorrowedAddresses& borrowed = (*it)->parameters->borrowed();
    if (!CanRun(borrowed, buffers)) continue;
    if (size_t copied_bytes = CountCopiedBytes(borrowed, buffers);
        copied_bytes <= min_copied_bytes) {
      best = it;
      min_copied_bytes = copied_bytes;
    }
  }
  return best;
}

// Removes an idle loop from `program` and returns it, or returns a new one that is not launched.
std::shared_ptr<Loop> AcquireLoop(const std::shared_ptr<Program>& program,
                                  const LargeBuffers& buffers) {
  BorrowingPolicy& policy = program->borrowing_policy;
  Lock lock(shared.mutex);
  policy.RecordCall(buffers);
  auto idle = FindIdleLoop(program->idle_loops, buffers);
  bool has_idle = idle != program->idle_loops.end();
  if (has_idle &&
      !policy.ShouldLaunch(CountCopiedBytes((*idle)->parameters->borrowed(), buffers))) {
    auto loop = std::move(*idle);
    program->idle_loops.erase(idle);
    return loop;
  }
  BorrowedAddresses borrowed = policy.SelectBorrowed(buffers, /*is_optional=*/has_idle);
  lock.unlock();
  auto loop = std::make_shared<Loop>();
  loop->program = program;
  loop->parameters.emplace(std::move(borrowed), buffers);
  return loop;
}

void WaitForCall(Call& call, Loop& loop) {
  auto is_done = [&] { return call.is_done.load(std::memory_order_acquire); };
  if (is_done()) return;
  for (auto deadline = Clock::now() + kSpinDuration; Clock::now() < deadline;) {
    std::this_thread::yield();
    if (is_done()) return;
  }
  Lock lock(shared.mutex);
  loop.call_done.wait(lock, is_done);
}

ffi::Error LaunchLoop(std::shared_ptr<Loop> loop) {
  Lock lock(shared.mutex);
  size_t max_idle = loop->program->borrowing_policy.max_idle_loops();
  if (size_t num_idle = loop->program->idle_loops.size(); num_idle >= max_idle) {
    EndIdleLoops(lock, [&](Loop& other) {
      return other.program == loop->program && num_idle-- >= max_idle;
    });
  }
  if (shared.is_closed)
    return ffi::Error(ffi::ErrorCode::kCancelled, "cachekit: Python is exiting");
  StartDetachedThread([loop] { RunLauncherThread(loop); });
  if (shared.num_loops++ == 0) shared.first_loop_launched.notify_one();
  return ffi::Error::Success();
}

ffi::Error CallProgram(CallSite* site, ffi::ThreadPool pool, Operands operands,
                       Results results) try {
  AnnotateHappensAfter(site);
  Program& program = *site->program;
  std::optional<PermutedOperands> permuted;
  if (site->needs_permutation) {
    if (operands.size() < program.operand_order.size()) return MakeMismatchError();
    permuted.emplace(operands, program.operand_order);
  }
  Call call{permuted ? permuted->AsOperands() : operands, results};

  LargeBuffers large_buffers;
  for (size_t i = 0; i < program.num_borrowed; ++i) {
    large_buffers.push_back(call.operands[program.num_copied + i]);
  }
  for (size_t index : program.borrowed_result_indices) large_buffers.push_back(results[index]);

  auto loop = AcquireLoop(site->program, large_buffers);
  bool was_idle = loop->promise.has_value();
  loop->call = &call;
  loop->parameters->FillOwnedOperands(large_buffers, program.num_borrowed, pool);
  if (was_idle) {
    ResumeLoop(*loop, loop->invariant_operands.Matches(call.operands));
  } else if (auto error = LaunchLoop(loop); error.failure()) {
    return error;
  }
  WaitForCall(call, *loop);
  return call.error.empty() ? ffi::Error::Success() : ffi::Error::Internal(std::move(call.error));
} catch (const std::exception& error) {  // Allocating a new loop or starting its thread failed.
  return ffi::Error::Internal(std::string("cachekit: cannot launch the callee: ") + error.what());
}

ffi::Error ExecuteCall(CallSite* site, ffi::ThreadPool pool, std::string_view,
                       ffi::RemainingArgs operands, ffi::RemainingRets results) {
  return CallProgram(site, pool, Operands(operands), Results(results));
}

ffi::Error ExecuteTiledCall(CallSite* site, ffi::ThreadPool pool, std::string_view,
                            int64_t tile_rows, std::string_view operand_roles,
                            std::string_view result_roles, ffi::RemainingArgs operands,
                            ffi::RemainingRets results) {
  TiledCall call{size_t(tile_rows), operand_roles, result_roles, Operands(operands),
                 Results(results)};
  auto callee = [&](Operands tile_operands, Results tile_results) {
    return CallProgram(site, pool, tile_operands, tile_results);
  };
  return RunTilesInParallel(call.CountTiles(), std::min(shared.num_cores, kMaxLoopsPerDevice), pool,
                            [&](size_t tile_index) { return call.RunTile(tile_index, callee); });
}

// Keeps the arithmetic of `_force_async_dispatch` in native.py from being eliminated.
ffi::Error IgnoreOperand(ffi::AnyBuffer) { return ffi::Error::Success(); }

// Handlers that the callee runs. Their first operand holds the address of its `Loop`. XLA runs
// the loop's condition and its body alternately, on any thread.

using LoopHandle = ffi::BufferR1<ffi::U8>;

Loop& GetLoop(LoopHandle handle) {
  Loop* loop;
  std::memcpy(&loop, handle.typed_data(), sizeof(loop));
  return *loop;
}

ffi::Error LoadInvariantOperands(LoopHandle handle, ffi::RemainingRets operands) {
  Loop& loop = GetLoop(handle);
  OrderedScope scope(&loop);
  size_t first_index = loop.program->num_copied + loop.program->num_borrowed;
  return loop.invariant_operands.Load(loop.call->operands, first_index, Results(operands));
}

ffi::Error LoadOperands(ffi::ThreadPool pool, LoopHandle handle, ffi::RemainingRets operands) {
  Loop& loop = GetLoop(handle);
  OrderedScope scope(&loop);
  return loop.load_plan.Run(loop.call->operands, Results(operands), operands.size(), pool);
}

ffi::Error StoreResults(ffi::ThreadPool pool, LoopHandle handle, ffi::RemainingArgs results,
                        ffi::RemainingRets /*aliased_results*/) {
  Loop& loop = GetLoop(handle);
  OrderedScope scope(&loop);
  loop.has_stored_results = true;
  return loop.store_plan.Run(Operands(results), loop.call->results, results.size(), pool);
}

// The loop's condition. It finishes the current call, because `StoreResults` can run before the
// rest of the body has.
ffi::Future AwaitNextCall(LoopHandle handle, ffi::RemainingArgs /*borrowed_results*/,
                          ffi::ResultBufferR0<ffi::PRED> should_continue) {
  Loop& loop = GetLoop(handle);
  OrderedScope scope(&loop);
  ffi::Promise promise;
  ffi::Future future(promise);
  bool has_run_call = std::exchange(loop.has_stored_results, false);
  Lock lock(shared.mutex);
  // Idle loops must never occupy every slot of a device, or a new loop would wait for the reaper.
  bool is_device_full = *loop.device_loop_count > kMaxLoopsPerDevice;
  if (!has_run_call || !loop.is_reusable || shared.is_closed || is_device_full) {
    *should_continue->typed_data() = !has_run_call && loop.call;
    promise.SetAvailable();
  } else {
    loop.should_continue = should_continue->typed_data();
    loop.promise = std::move(promise);
    loop.is_marked_for_reaping = false;
    loop.program->idle_loops.push_back(loop.shared_from_this());
  }
  if (has_run_call) FinishCall(loop, lock);
  return future;
}

}  // namespace

// The symbols that library.py loads. Stored entries contain the names of the handlers.
#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(cachekit_instantiate, InstantiateCallSite,
                              ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cachekit_call, ExecuteCall,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::State<CallSite>>()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<std::string_view>("program")
                                  .RemainingArgs()
                                  .RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cachekit_tiles, ExecuteTiledCall,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::State<CallSite>>()
                                  .Ctx<ffi::ThreadPool>()
                                  .Attr<std::string_view>("program")
                                  .Attr<int64_t>("tile_rows")
                                  .Attr<std::string_view>("operand_roles")
                                  .Attr<std::string_view>("result_roles")
                                  .RemainingArgs()
                                  .RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cachekit_ballast, IgnoreOperand,
                              ffi::Ffi::Bind().Arg<ffi::AnyBuffer>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(cachekit_hold, LoadInvariantOperands,
                              ffi::Ffi::Bind().Arg<LoopHandle>().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    cachekit_load, LoadOperands,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<LoopHandle>().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    cachekit_store, StoreResults,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<LoopHandle>().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    cachekit_next, AwaitNextCall,
    ffi::Ffi::Bind().Arg<LoopHandle>().RemainingArgs().Ret<ffi::BufferR0<ffi::PRED>>());

extern "C" {

ffi::TypeId* cachekit_get_state_type_id() { return &CallSite::id; }

const ffi::TypeInfo* cachekit_get_state_type_info() {
  static constexpr ffi::TypeInfo info = ffi::MakeTypeInfo<CallSite>();
  return &info;
}

void cachekit_open(LaunchCallback launch_callback, size_t num_cores) {
  shared.launch_callback = launch_callback;
  shared.num_cores = num_cores;
  StartDetachedThread(RunReaperThread);
}

// Rejects further launches and ends all loops. Returns false if some are still running: call again.
bool cachekit_close() {
  Lock lock(shared.mutex);
  shared.is_closed = true;
  EndIdleLoops(lock, [](Loop&) { return true; });
  return shared.loop_ended.wait_for(lock, 100ms, [] { return shared.num_loops == 0; });
}

void cachekit_register_program(const char* name, size_t num_copied, size_t num_borrowed) {
  Lock lock(shared.mutex);
  shared.programs[name] =
      std::make_shared<Program>(Program{name, num_copied, num_borrowed, {}, {}, {}, {}});
}

// Must be called before any caller of the program is loaded.
void cachekit_set_operand_order(const char* name, const size_t* order, size_t count) {
  Lock lock(shared.mutex);
  shared.programs.at(name)->operand_order.assign(order, order + count);
}

// Must be called before any caller of the program is loaded.
void cachekit_set_borrowed_results(const char* name, const size_t* indices, size_t count) {
  Lock lock(shared.mutex);
  shared.programs.at(name)->borrowed_result_indices.assign(indices, indices + count);
}

// Resolves `alias` to the program `name` in callers that are loaded later. A null `name` unsets it.
void cachekit_set_alias(const char* alias, const char* name) {
  Lock lock(shared.mutex);
  shared.aliases.erase(alias);
  if (name) shared.aliases.emplace(alias, name);
}

// Ends every idle loop, without waiting for the reaper thread.
void cachekit_end_idle_loops() {
  Lock lock(shared.mutex);
  EndIdleLoops(lock, [](Loop&) { return true; });
}

// Returns false, and does nothing, if a call site or a loop still refers to the program.
bool cachekit_unregister_program(const char* name) {
  Lock lock(shared.mutex);
  auto entry = shared.programs.find(name);
  if (entry->second.use_count() > 1) return false;
  shared.programs.erase(entry);
  return true;
}

// The launch callback calls the remaining functions, on the launcher thread.
void cachekit_record_launch(Loop* loop, size_t device_id, size_t scratch_bytes) {
  Lock lock(shared.mutex);
  loop->program->borrowing_policy.SetScratchBytes(scratch_bytes);
  loop->device_loop_count = &shared.loop_counts_by_device[device_id];
  ++*loop->device_loop_count;
  AnnotateHappensBefore(loop);  // The launch callback executes the loop next.
}

void cachekit_allow_reuse(Loop* loop) { loop->is_reusable = true; }
void cachekit_set_launch_error(Loop* loop, const char* message) { loop->launch_error = message; }

}  // extern "C"

#pragma GCC visibility pop
