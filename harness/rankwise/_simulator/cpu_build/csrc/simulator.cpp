// Simulated cuda and xpu devices for a CPU build of torch. This is the one translation unit, and
// holds the functions that native.py calls, with the GIL held.

#include "torch.h"
// Each part uses those before it.
#include "machine.h"
#include "accesses.h"
#include "ordering.h"
#include "memory.h"
#include "generator.h"
#include "runtime.h"
#include "crossing.h"
#include "mixing.h"
#include "traits.h"
#include "arguments.h"
#include "indexing.h"
#include "pinned_use.h"
#include "kernels.h"
#include "registration.h"

using namespace rankwise;

namespace {

// ctypes raises the Python exception that a call leaves behind.
template <class Call>
auto for_python(Call call) -> decltype(call()) {
  try {
    return call();
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return decltype(call())();
}

at::Tensor tensor_at(c10::TensorImpl* impl) {
  return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void rankwise_install(bool cuda, int devices, size_t capacity, const char* traits, void (*note_gap)(const char*)) {
  for_python([&] {
    machine = {cuda ? c10::kCUDA : c10::kXPU, devices, capacity, note_gap};
    register_runtime();
    register_kernels(read_traits(traits));
  });
}

void rankwise_start() {
  for_python([] {
    at::globalContext().lazyInitDevice(machine.type);
    torch::utils::register_fork_handler_for_device_init(machine.type);
  });
}

bool rankwise_in_bad_fork() { return torch::utils::is_device_in_bad_fork(machine.type); }
int rankwise_device_count() { return device_count(); }
int rankwise_current_device() { return current_device; }
int rankwise_current_stream(int index) { return for_python([&] { return current_stream(index).id(); }); }

int rankwise_physical_index(int index) {
  return for_python([&] { return (started_with ? *started_with : read_mask())[resolve(index)]; });
}

void* rankwise_stream_handle(int index, int id) {
  return for_python([&] { return guards.getStreamNativeHandle(stream_at(index, id)); });
}

double rankwise_elapsed(void* start, void* end) { return for_python([&] { return guards.elapsedTime(start, end, -1); }); }

PyObject* rankwise_default_generator(int index) {
  return for_python([&] { return THPGenerator_Wrap(DeviceGenerator::default_for(index)); });
}

c10::Allocator* rankwise_device_allocator() { return &DeviceMemory::get(); }
c10::Allocator* rankwise_pinned_allocator() { return &PinnedMemory::get(); }
bool rankwise_pin(void* data, size_t bytes) { return PinnedMemory::get().pin(data, bytes); }
bool rankwise_unpin(void* data) { return PinnedMemory::get().unpin(data); }
double rankwise_fraction(int index) { return for_python([&] { return DeviceMemory::get().fraction(resolve(index)); }); }
void rankwise_set_fraction(int index, double share) { for_python([&] { DeviceMemory::get().fraction(resolve(index)) = share; }); }

// Exchanges the memory of two storages.
void rankwise_swap_memory(c10::StorageImpl* one, c10::StorageImpl* other) {
  for_python([&] {
    size_t bytes = one->nbytes();
    one->set_nbytes(other->nbytes());
    other->set_nbytes(bytes);
    other->set_data_ptr_noswap(one->set_data_ptr(std::move(other->mutable_data_ptr())));
  });
}

// A negative index stands for the host.
PyObject* rankwise_alias(c10::TensorImpl* tensor, int index) {
  return for_python([&] {
    return THPVariable_Wrap(lasting_alias(tensor_at(tensor), index < 0 ? c10::Device(c10::kCPU) : device_at(index)));
  });
}

int rankwise_sync_debug_mode() { return sync_debug_mode; }
void rankwise_set_sync_debug_mode(int mode) { sync_debug_mode = mode; }

void rankwise_watch(Ordering::Report report) {
  PinnedUse::stop();
  ordering.watch(report);
}

void rankwise_record_host_read(c10::TensorImpl* tensor, const char* what) {
  for_python([&] {
    if (auto touch = pinned_touch_of(tensor_at(tensor), false, what)) ordering.host_step(*touch);
  });
}

bool rankwise_is_being_copied(c10::TensorImpl* tensor) {
  return ordering.watching() && for_python([&] {
    auto touch = pinned_touch_of(tensor_at(tensor), false, "");
    return touch && ordering.is_in_use(*touch);
  });
}

void rankwise_record_access(c10::TensorImpl* tensor, bool write, const char* what) {
  static auto& names = *new std::set<std::string>;
  if (!ordering.watching()) return;
  for_python([&] {
    if (auto touch = touch_of(tensor_at(tensor), write, names.insert(what).first->c_str())) {
      touch->access.collective = true;
      ordering.step(*touch, false);
    }
  });
}

}  // extern "C"
#pragma GCC visibility pop
