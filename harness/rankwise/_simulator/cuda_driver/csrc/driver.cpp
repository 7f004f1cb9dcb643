// A pretend CUDA driver, beneath torch's own allocator, streams and NCCL backend. This is the one
// translation unit, and holds the functions that only this joint's Python calls.

#include "../../core/csrc/simulator.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <netdb.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <span>
#include <thread>

// Each part uses those before it.
#include "binding.h"
#include "virtuals.h"
#include "devices.h"
#include "works.h"
#include "streams.h"
#include "memory.h"
#include "graphs.h"
#include "nvml.h"
#include "nccl.h"
#include "dry_tensors.h"
#include "dry_kernels.h"

namespace rankwise {

// These launch no kernel, so they stay torch's own.
bool register_own_kernel(const c10::OperatorHandle& op, const std::string& name, bool is_view) {
  static const std::set<std::string> kept = {
      "empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_efficientzerotensor", "_fused_sdp_choice"};
  return is_view || kept.contains(name.substr(0, name.find('.')));
}

// Calls a node that Python has captured. Returns its error, or null.
inline const char* (*replay_node)(void* node, void* stream);

inline void adjust_hooks() {
  using Hooks = at::CUDAHooksInterface;
  const Hooks& hooks = at::detail::getCUDAHooks();
  // torch asks this before it gives a batch norm, an RNN or a sampler to cuDNN.
  replace_virtual(hooks, &Hooks::compiledWithCuDNN, +[] { return false; });
  // Symmetric memory does not come from the driver. It is on the current device.
  replace_virtual(hooks, &Hooks::getDeviceFromPtr, +[](const Hooks*, void* data) {
    Block* block = DriverMemory::get().find(data);
    return device_at(block ? block->device : -1);
  });
}

#pragma GCC visibility push(default)
extern "C" {

void rankwise_name_card(const char* name) { card_name = name; }
void rankwise_describe_card(const char* property, int value) { card[property] = value; }
void rankwise_serve(const char* name, void* function) { served[name] = function; }

void rankwise_install(bool, int devices, size_t capacity, const char* traits, void (*note_gap)(const char*)) {
  for_python([&] {
    machine = {c10::kCUDA, devices, capacity, note_gap};
    for (auto part : {serve_devices, serve_streams, serve_memory, serve_graphs, serve_nvml, serve_nccl, Works::follow}) part();
    bind_loaded_libraries();
    adjust_hooks();
    register_accounts();
    follow_allocator();
    register_host_memory();
    keep_across_forks<[]() -> auto& { return DriverMemory::get().mutex(); }>();
    keep_across_forks<[]() -> auto& { return Queries::mutex; }>();
    keep_across_forks<[]() -> auto& { return Works::mutex; }>();
    register_kernels(read_traits(traits));
  });
}

int rankwise_driver_device() { return driver_device; }
void rankwise_launched(void* stream, int device, bool holds_host) { for_python([&] { Works::launched(stream_of(stream, device), holds_host); }); }

void rankwise_on_communicator_end(void (*function)(CommunicatorHandle*, bool)) { end_communicator = function; }
void rankwise_set_nccl_error(const char* text) { std::snprintf(nccl_error, sizeof(nccl_error), "%s", text); }

// Whether the bytes stay within their allocation, as far as that is known.
bool rankwise_is_in_bounds(const char* data, size_t bytes) {
  Block* block = DriverMemory::get().find(data);
  return data && (!block || data + bytes <= block->data + block->requested);
}

void rankwise_record_range(const char* data, size_t bytes, bool write, const char* what, bool is_collective, void* stream, int device) {
  if (!ordering.watching()) return;
  for_python([&] {
    auto touch = touch_of(data, bytes, write, what, stream_of(stream, device));
    if (touch) record_named(*touch, is_collective);
    if (CapturePtr capture = touch ? captures.of(touch->stream) : nullptr) capture->note_use(data, touch->access);
  });
}

void rankwise_settle_stream(void* stream, int device) { for_python([&] { backlog.wait(backlog.last_of(stream_of(stream, device))); }); }

// If the stream is being captured, each replay will call `node` with the handle of a stream.
bool rankwise_capture(void* stream, int device, void* node) {
  return captures.any() && for_python([&] {
    CapturePtr capture = captures.of(stream_of(stream, device));
    if (!capture) return false;
    Py_IncRef(node);
    std::shared_ptr<void> kept(node, [](void* object) {
      if (Py_IsInitialized()) WithGil(), Py_DecRef(object);
    });
    capture->add(stream_of(stream, device), [kept](c10::Stream shadow) {
      if (const char* error = replay_node(kept.get(), handle_of(shadow))) throw std::runtime_error(error);
    });
    return true;
  });
}

void rankwise_on_replay(decltype(replay_node) function) { replay_node = function; }

// Makes one stream wait for another.
void rankwise_follow(void* stream, void* other, int device) {
  for_python([&] { Event::on(stream_of(other, device)).hold_up(stream_of(stream, device)); });
}

void rankwise_begin_dry_run(const char* whole, const char* traits, void (*on_read)()) {
  note_read = on_read;
  for_python([&] { begin_dry_run(whole, read_traits(traits)); });
}

void rankwise_set_patience(int milliseconds) { backlog.patience = std::chrono::milliseconds(milliseconds); }
int rankwise_truth_of_range(const void* data, size_t bytes) { return contents.worst(data, bytes); }
void rankwise_set_truth_of_range(const void* data, size_t bytes, int truth) { contents.set(data, bytes, Truth(truth)); }
int rankwise_truth_of(c10::TensorImpl* tensor) { return for_python([&] { return Borrowed::sweep(), truth_of(tensor_at(tensor)); }); }
void rankwise_set_truth(c10::TensorImpl* tensor, int truth) { for_python([&] { set_truth(tensor_at(tensor), Truth(truth)); }); }
bool rankwise_is_large(c10::TensorImpl* tensor) { return is_large(tensor_at(tensor)); }

void rankwise_make_up(c10::TensorImpl* tensor) {
  for_python([&] { Unseen(), Temporarily(DryKernel::is_inside, true), make_up(tensor_at(tensor)); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace rankwise
