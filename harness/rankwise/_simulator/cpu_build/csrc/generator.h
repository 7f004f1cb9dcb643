// A device's random generator. Its state is a seed and an offset, laid out as Philox's is on real
// devices, because DTensor and activation checkpointing read and write it. The numbers differ.
#pragma once

namespace rankwise {

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(c10::DeviceIndex index)
      : GeneratorImpl({machine.type, index}, c10::DispatchKeySet(machine.key())) {}

  static const at::Generator& default_for(c10::DeviceIndex index) {
    static auto* defaults = [] {
      auto* made = new at::Generator[kMostDevices];
      for (int i = 0; i < machine.devices; ++i) {
        made[i] = at::make_generator<DeviceGenerator>(i);
        made[i].seed();
      }
      return made;
    }();
    return defaults[resolve(index)];
  }

  // A CPU generator for one kernel, which depends on nothing but the seed and the offset. Its words
  // are filled in directly, since seeding a Mersenne twister takes longer than a small operator.
  const at::Generator& draw() {
    static thread_local at::Generator host = at::detail::createCPUGenerator();
    static thread_local at::mt19937 engine;
    std::lock_guard lock(mutex_);
    uint64_t counter = mix(mix(state_->seed) + state_->offset);
    state_->offset += kStride;
    auto* impl = host.get<at::CPUGeneratorImpl>();
    at::mt19937_data_pod data{counter, at::MERSENNE_STATE_N + 1, true, 0};
    for (int i = 0; i < at::MERSENNE_STATE_N; i += 2) {
      uint64_t words = mix(counter += kGoldenRatio);
      std::memcpy(&data.state_[i], &words, sizeof(words));
    }
    engine.set_data(data);
    impl->set_engine(engine);
    impl->set_next_float_normal_sample(std::nullopt);
    impl->set_next_double_normal_sample(std::nullopt);
    return host;
  }

  // Generators share a state this way when torch.compile recomputes a random operator.
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().type() == machine.type, "Expected a ", machine.name(), " Generator");
    state_ = static_cast<DeviceGenerator*>(other.get())->state_;
  }

  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    auto sharing = c10::make_intrusive<DeviceGenerator>(device().index());
    sharing->state_ = state_;
    return sharing;
  }

  void set_current_seed(uint64_t seed) override { *state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_->seed; }
  uint64_t get_offset() const override { return state_->offset; }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kStride == 0, "offset must be a multiple of 4");
    state_->offset = offset;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state_->seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    size_t size = bytes.numel();
    TORCH_CHECK(size == sizeof(State) || size == sizeof(State::seed), "RNG state is wrong size");
    State given;
    std::memcpy(&given, bytes.data(), size);
    set_offset(given.offset);
    state_->seed = given.seed;
  }

 private:
  static constexpr uint64_t kStride = 4, kGoldenRatio = 0x9e3779b97f4a7c15;

  // The last step of SplitMix64.
  static uint64_t mix(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  };

  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator(device().index());
    *copy->state_ = *state_;
    return copy;
  }

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace rankwise
