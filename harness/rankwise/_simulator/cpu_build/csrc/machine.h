// What is simulated, which of its devices this process sees, and each thread's place on them.
#pragma once

namespace rankwise {

constexpr int kMostDevices = 64;
// Like torch's: a default stream, then a pool for each of two priorities, handed out in turn.
constexpr int kPoolSize = 32;
constexpr int kStreamsPerDevice = 1 + 2 * kPoolSize;
// torch's allocator keeps blocks up to this size in one pool, and larger ones in another.
constexpr size_t kLargestSmall = 1 << 20;
// A device's UUID starts with this number plus its physical index.
constexpr unsigned kFirstUuid = 0x51300000;

struct Machine {
  c10::DeviceType type = c10::kCUDA;
  int devices = 0;
  size_t capacity = 0;
  void (*note_gap)(const char* what) = nullptr;

  bool is_cuda() const { return type == c10::kCUDA; }
  const char* name() const { return is_cuda() ? "CUDA" : "XPU"; }
  c10::DispatchKey key(c10::DispatchKey functionality = c10::DispatchKey::Dense) const {
    return c10::toRuntimePerBackendFunctionalityKey(
        functionality, is_cuda() ? c10::BackendComponent::CUDABit : c10::BackendComponent::XPUBit);
  }
};
inline Machine machine;

[[noreturn]] inline void not_simulated(const std::string& what) {
  machine.note_gap(what.c_str());
  C10_THROW_ERROR(NotImplementedError, "not simulated: " + what);
}

// A simulated node has fewer than the machine, whatever its mask names.
inline int installed_devices() {
  const char* on_node = std::getenv("RANKWISE_NODE_DEVICES");
  return on_node ? std::min(std::atoi(on_node), machine.devices) : machine.devices;
}

// CUDA keeps the mask's order, stops at the first entry that names no device, and shows nothing if
// one is repeated. Level Zero passes over such entries, keeps its own order, and ignores an empty
// mask.
inline std::vector<int> read_mask() {
  const char* mask = std::getenv(machine.is_cuda() ? "CUDA_VISIBLE_DEVICES" : "ZE_AFFINITY_MASK");
  int installed = installed_devices();
  std::vector<int> shown;
  if (!mask || (!*mask && !machine.is_cuda())) {
    for (int index = 0; index < installed; ++index) shown.push_back(index);
    return shown;
  }
  std::istringstream entries(mask);
  for (std::string entry; std::getline(entries, entry, ',');) {
    int index = -1;
    if (unsigned uuid; std::sscanf(entry.c_str(), "GPU-%8x", &uuid) == 1) {
      index = static_cast<int>(uuid - kFirstUuid);
    } else {
      std::sscanf(entry.c_str(), "%d", &index);
    }
    bool exists = 0 <= index && index < installed;
    bool repeated = std::find(shown.begin(), shown.end(), index) != shown.end();
    if (machine.is_cuda() && !exists) break;
    if (machine.is_cuda() && repeated) return {};
    if (exists && !repeated) {
      auto place = machine.is_cuda() ? shown.end() : std::upper_bound(shown.begin(), shown.end(), index);
      shown.insert(place, index);
    }
  }
  return shown;
}

// The mask counts as it stands when the driver starts.
inline std::atomic<const std::vector<int>*> started_with{nullptr};

inline int device_count() {
  const auto* shown = started_with.load();
  return static_cast<int>(shown ? shown->size() : read_mask().size());
}

inline void start_driver() {
  if (started_with.load()) return;
  TORCH_CHECK(
      device_count() > 0,
      machine.is_cuda() ? "No CUDA GPUs are available" : "No XPU devices are available.");
  started_with = new std::vector<int>(read_mask());
}

// torch checks this itself only where it would start the driver, and so not for inherited tensors.
inline void check_not_forked() {
  TORCH_CHECK(
      !torch::utils::is_device_in_bad_fork(machine.type), machine.name(),
      " error: initialization error. Cannot re-initialize ", machine.name(),
      " in forked subprocess, such as a DataLoader's worker. Keep it to host tensors that it does not pin, ",
      "or start it with 'spawn'.");
}

// torch.cuda.set_sync_debug_mode: 0 allows the host to wait for a device, 1 warns and 2 refuses.
inline std::atomic<int> sync_debug_mode{0};

inline void check_synchronizing() {
  TORCH_CHECK(sync_debug_mode != 2, "called a synchronizing CUDA operation");
  if (sync_debug_mode == 1) TORCH_WARN("called a synchronizing CUDA operation");
}

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local uint8_t current_streams[kMostDevices] = {};

// The index of an existing device. A negative one stands for the current device.
inline c10::DeviceIndex resolve(c10::DeviceIndex index) {
  if (index < 0) return current_device;
  if (index < device_count()) return index;
  if (machine.is_cuda()) {
    constexpr int cudaErrorInvalidDevice = 101;
    throw c10::AcceleratorError(
        {__func__, __FILE__, __LINE__}, cudaErrorInvalidDevice, "CUDA error: invalid device ordinal");
  }
  TORCH_CHECK(
      false, "The device index is out of range. It must be in [0, ", device_count(), "), but got ",
      static_cast<int>(index), ".");
}

inline c10::Device device_at(c10::DeviceIndex index) { return {machine.type, resolve(index)}; }

inline c10::Stream stream_at(c10::DeviceIndex index, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, device_at(index), id);
}

inline c10::Stream current_stream(c10::DeviceIndex index) {
  return stream_at(index, current_streams[resolve(index)]);
}

inline c10::Stream pooled_stream(c10::DeviceIndex index, bool high_priority) {
  static std::atomic<unsigned> taken[kMostDevices][2];
  unsigned turn = taken[resolve(index)][high_priority]++ % kPoolSize;
  return stream_at(index, 1 + turn + (high_priority ? kPoolSize : 0));
}

}  // namespace rankwise
