// Gives each operator its kernel on the device.
#pragma once

namespace rankwise {

// The CPU's kernel for a dense view, or for a description, never looks at the device.
template <c10::DispatchKey host_key>
void pass_to_host(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(host_key), stack);
}

// Both `empty` and `empty_strided`, which are refused before any memory is asked of the host.
inline void make_empty(const c10::OperatorHandle& op, Stack* stack) {
  bool strided = op.operator_name().overload_name.empty();
  auto values = torch::jit::last(*stack, 6);
  auto options = values.slice(strided ? 2 : 1);  // dtype, layout, device, pin_memory
  TORCH_CHECK(options[3].isNone() || !options[3].toBool(), "Only dense CPU tensors can be pinned");
  at::globalContext().lazyInitDevice(machine.type);
  check_not_forked();
  c10::DeviceGuard guard(options[2].isNone() ? device_at(-1) : options[2].toDevice());
  auto dtype = options[0].isNone() ? c10::get_default_dtype_as_scalartype() : options[0].toScalarType();
  c10::DispatchKeySet keys(machine.key());
  at::Tensor tensor;
  if (strided) {
    tensor = at::detail::empty_strided_generic(
        values[0].toDimVector(), values[1].toDimVector(), &DeviceMemory::get(), keys, dtype);
  } else {
    auto format = values[5].isNone() ? c10::MemoryFormat::Contiguous : values[5].toMemoryFormat();
    tensor = at::detail::empty_generic(values[0].toDimVector(), &DeviceMemory::get(), keys, dtype, format);
  }
  if (at::globalContext().deterministicAlgorithms() && at::globalContext().deterministicFillUninitializedMemory()) {
    at::native::fill_empty_deterministic_(tensor);
  }
  torch::jit::drop(*stack, 6);
  stack->emplace_back(std::move(tensor));
}

inline void record_stream(const c10::OperatorHandle&, Stack* stack) {
  auto values = torch::jit::last(*stack, 2);
  DeviceMemory::get().recordStream(values[0].toTensor().storage().data_ptr(), values[1].toStream());
  torch::jit::drop(*stack, 2);
}

inline void refuse_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack*) {
  not_simulated(
      std::string("the ") + c10::toString(keys.highestPriorityTypeId()) + " kernel of " +
      c10::toString(op.operator_name()));
}

// Every operator that has a CPU kernel is registered by name: a fallback would come after the
// operator's composite kernel, which reaches for the device's own code.
inline void register_kernels(const std::unordered_map<std::string, Traits>& table) {
  using c10::DispatchKey;
  using c10::KernelFunction;
  auto& dispatcher = c10::Dispatcher::singleton();
  auto& kept = *new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    bool decomposes = op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
    std::string full = name.name.substr(6) + (name.overload_name.empty() ? "" : "." + name.overload_name);
    Traits traits = table.contains(full) ? table.at(full) : Traits();
    traits_by_name.emplace(name.name, traits);
    const auto& arguments = op->schema().arguments();
    bool is_view = !arguments.empty() && arguments[0].alias_info() && !arguments[0].alias_info()->isWrite();
    traits.shape_only |= is_view;

    for (auto layout : {DispatchKey::Dense, DispatchKey::Sparse, DispatchKey::SparseCsr, DispatchKey::NestedTensor}) {
      auto host_key = c10::toRuntimePerBackendFunctionalityKey(layout, c10::BackendComponent::CPUBit);
      bool dense = layout == DispatchKey::Dense;
      if (op->hasKernelForDispatchKey(machine.key(layout))) continue;
      if (decomposes && layout != DispatchKey::NestedTensor) continue;
      KernelFunction kernel;
      if (dense && full == "record_stream") {
        kernel = KernelFunction::makeFromBoxedFunction<&record_stream>();
      } else if (dense && (full == "empty.memory_format" || full == "empty_strided")) {
        kernel = KernelFunction::makeFromBoxedFunction<&make_empty>();
      } else if (!op->hasKernelForDispatchKey(host_key) && !(dense && (traits.composite || traits.checks_devices))) {
        continue;
      } else if (dense && is_view) {
        kernel = KernelFunction::makeFromBoxedFunction<&pass_to_host<DispatchKey::CPU>>();
      } else if (traits.describes) {
        kernel = KernelFunction::makeFromBoxedFunction<&pass_to_host<DispatchKey::NestedTensorCPU>>();
      } else {
        kernel = KernelFunction::makeFromBoxedFunctor(std::make_unique<HostKernel>(op->schema(), host_key, traits));
      }
      kept.push_back(dispatcher.registerImpl(name, machine.key(layout), kernel, std::nullopt, nullptr, "rankwise"));
    }
  }
  for (auto layout : {DispatchKey::Dense, DispatchKey::NestedTensor, DispatchKey::Quantized}) {
    kept.push_back(dispatcher.registerFallback(
        machine.key(layout), KernelFunction::makeFromBoxedFunction<&refuse_operator>(), "rankwise"));
  }
}

}  // namespace rankwise
