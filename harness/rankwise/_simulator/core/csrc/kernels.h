// The kernels of a simulated device: for nearly every operator, the CPU's own.
#pragma once

namespace rankwise {

using torch::jit::Stack;

template <class Convert>
void convert_tensors(c10::IValue& value, Convert convert) {
  if (value.isTensor()) {
    value = convert(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    // The caller still holds the list.
    c10::impl::GenericList converted(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) {
      converted.push_back(item.isTensor() ? c10::IValue(convert(item.toTensor())) : item);
    }
    value = std::move(converted);
  }
}

// Whether this thread runs operators in the place of a compiled kernel. That would have its
// constants built in, where they copy them from the host.
inline thread_local bool is_substituting = false;

class HostKernel final : public c10::OperatorKernel {
 public:
  HostKernel(const c10::FunctionSchema& schema, c10::DispatchKey host_key, Traits traits)
      : host_keys_(host_key), traits_(std::move(traits)), name_(schema.name()),
        waits_(waits_of(name_)), check_(check_of(name_, schema.overload_name())) {
    const auto& arguments = schema.arguments();
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (arguments[i].name() == "generator") generator_ = i;
      if (arguments[i].name() == "non_blocking") non_blocking_ = i;
      if (arguments[i].name() == "driver" && name_ == "aten::_linalg_svd" && machine.is_cuda()) svd_driver_ = i;
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    const auto& arguments = op.schema().arguments();
    size_t first = stack->size() - arguments.size();
    c10::IValue* values = stack->data() + first;
    std::optional<c10::Device> device = check_devices(arguments, values);
    // Only a generator was on the device. The CPU's kernel refuses that.
    if (!device) return op.redispatchBoxed(host_keys_, stack);
    if (!traits_.shape_only) check_not_forked();
    // The CPU's entry is then the composite kernel, which works on any device.
    if (traits_.checks_devices) return op.redispatchBoxed(host_keys_, stack);
    if (check_) check_(values);
    if (!traits_.nondeterministic.empty()) at::globalContext().alertNotDeterministic(traits_.nondeterministic);
    CapturePtr capture = captures.any() ? captures.of(current_stream(device->index())) : nullptr;
    at::Generator generator = generator_ ? generator_of(values[*generator_], *device) : at::Generator();
    if (generator_) values[*generator_] = capture ? at::detail::createCPUGenerator() : draw_from(generator);
    if (svd_driver_) values[*svd_driver_] = c10::IValue();  // the CPU has no choice of them
    bool multiplies = traits_.reciprocal && invert_divisor(values[0].toTensor(), values[1]);
    bool waits_for_copy = non_blocking_ && !values[*non_blocking_].toBool();
    if (is_substituting && name_ == "aten::copy_") waits_for_copy &= values[0].toTensor().is_cpu();
    bool may_be_held = capture || !backlog.empty();
    bool waits_matter = may_be_held || ordering.watching() || debugs_synchronizing();
    bool waits_for_arguments = waits_matter && waits_ && waits_(values);
    Stack given;
    if (may_be_held) given.assign(values, values + arguments.size());

    Crossing crossing;
    bool results_leave = lend(crossing, arguments, values, *device);
    bool blocks_host = waits_matter && (waits_for_arguments || (results_leave && waits_for_copy) ||
                                        blocks(crossing, waits_for_copy));
    if (blocks_host) check_synchronizing();
    c10::OperatorHandle kernel = multiplies ? product_like(op) : op;
    if (may_be_held && touches_memory(crossing)) {
      if (capture && blocks_host) capture->refuse(kUnsupportedInCapture, ", since the host would wait for " + name_);
      bool can_wait = !blocks_host && !results_leave && can_be_put_off(op, crossing, *device);
      TaskPtr before = backlog.last_of(current_stream(device->index()));
      if (can_wait && (capture || (before && !backlog.full() && !backlog.wait_briefly(before))) &&
          (put_off(kernel, given, *device, generator, 0) || put_off(kernel, given, *device, generator, 1))) {
        stack->resize(first);
        stack->insert(stack->end(), given.begin(), given.end());
        return;
      }
      if (capture) {
        // An error in the arguments is the test's own, and shows here.
        if (can_wait) put_off(kernel, given, *device, generator, 0, true);
        not_simulated(name_ + " in a CUDA graph");
      }
      backlog.wait(before);
      for (const Crossing::Lent& lent : crossing.tensors) {
        if (on_device(lent.tensor)) backlog.wait(backlog.last_of(current_stream(lent.tensor.get_device())));
      }
    }
    Stack indexing;  // the kernel takes its arguments off the stack
    if (traits_.indexes && values[0].toTensor().layout() == c10::kStrided) indexing.assign(values, values + arguments.size());
    run(kernel, stack, first, *device);
    crossing.carry_back();
    for (size_t i = first; !results_leave && i < stack->size(); ++i) {
      convert_tensors((*stack)[i], [&](const at::Tensor& result) { return crossing.to_device(result, *device); });
    }
    if (ordering.watching() && !traits_.shape_only) record(crossing, indexing, *device, blocks_host);
  }

 private:
  // Turns the arguments into the host's. Returns whether the results are to stay on the host.
  static bool lend(Crossing& crossing, const std::vector<c10::Argument>& arguments, c10::IValue* values, c10::Device device) {
    bool results_leave = false;
    for (size_t i = 0; i < arguments.size(); ++i) {
      c10::IValue& value = values[i];
      if (value.isDevice()) {
        results_leave = value.toDevice().type() != machine.type;
        if (!results_leave) value = c10::Device(c10::kCPU);
      } else if (value.isStorage()) {
        check_storage(device, value.toStorage().device());
        value = crossing.to_host(value.toStorage());
      } else {
        bool written = arguments[i].alias_info() && arguments[i].alias_info()->isWrite();
        convert_tensors(value, [&](const at::Tensor& tensor) { return crossing.to_host(tensor, written); });
      }
    }
    return results_leave;
  }

  // A tensor that is resized takes its elements along.
  bool touches_memory(const Crossing& crossing) const {
    return !traits_.shape_only || (name_.starts_with("aten::resize") && crossing.tensors[0].tensor.numel() > 0);
  }

  bool can_be_put_off(const c10::OperatorHandle& op, const Crossing& crossing, c10::Device device) const {
    bool can = !traits_.shape_only && (traits_.indexes || !op.hasTag(at::Tag::dynamic_output_shape));
    for (const c10::Argument& result : op.schema().returns()) {
      can &= result.type()->isSubtypeOf(*c10::TensorType::get()) || result.type()->isSubtypeOf(*c10::ListType::ofTensors());
    }
    for (const auto& [tensor, alias, written] : crossing.tensors) {
      can &= tensor.layout() == c10::kStrided && !tensor.is_nested() && (tensor.is_cpu() || tensor.device() == device);
    }
    return can;
  }

  // Queues the kernel on its stream, and replaces the arguments with the results that it will fill.
  // Their shapes come from a run on blank memory: zeros suit an index, and ones a divisor. If both
  // fail, so may the real run, and the caller has to wait and see.
  bool put_off(const c10::OperatorHandle& op, Stack& values, c10::Device device, const at::Generator& generator, char blank,
               bool raises = false) const {
    const auto& arguments = op.schema().arguments();
    Stack results = values, later = values;
    for (Stack* each : {&results, &later}) {
      if (generator_) (*each)[*generator_] = values[*generator_].toGenerator().clone();
    }
    Crossing trial;
    trial.blank = blank;
    lend(trial, arguments, results.data(), device);
    try {
      run(op, &results, 0, device);
    } catch (const c10::Error&) {
      if (raises) throw;
      return false;
    }
    trial.carry_back();
    for (c10::IValue& value : later) convert_tensors(value, staged);
    Crossing crossing;
    lend(crossing, arguments, later.data(), device);
    std::vector<at::Tensor> targets;
    for (c10::IValue& value : results) {
      convert_tensors(value, [&](const at::Tensor& result) { return trial.to_device(result, device); });
      each_tensor(value, [&](const at::Tensor& result) { targets.push_back(crossing.to_host(result, true)); });
    }
    if (ordering.watching()) record(trial, {}, device, false);
    auto work = [this, op, targets, device, learning = c10::GradMode::is_enabled(), kept = crossing.memories()](Stack& given) {
      c10::AutoGradMode mode(learning);
      run(op, &given, 0, device);
      fill(targets, given);
    };
    c10::Stream stream = current_stream(device.index());
    if (CapturePtr capture = captures.of(stream)) {
      capture->add(stream, [this, work, later, generator](c10::Stream shadow) {
        Stack given = later;
        if (generator_) given[*generator_] = draw_from(generator).clone();  // each replay draws anew
        backlog.add(shadow, [work, given]() mutable { work(given); });
      });
    } else {
      backlog.add(stream, [work, later]() mutable { work(later); });
    }
    values = std::move(results);
    return true;
  }

  // A real device is given a copy of the host's arguments at once, unless they are pinned.
  static at::Tensor staged(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.is_cpu() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
    c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    return PinnedMemory::get().holds(tensor.storage().data()) ? tensor : tensor.clone();
  }

  void fill(const std::vector<at::Tensor>& targets, const Stack& results) const {
    auto target = targets.begin();
    for (const c10::IValue& value : results) {
      each_tensor(value, [&](const at::Tensor& result) {
        if (target == targets.end() || target->storage().nbytes() != result.storage().nbytes()) {
          not_simulated(name_ + " behind an unfinished collective");
        }
        const c10::Storage& storage = (target++)->storage();
        contents.move(storage.mutable_data(), result.storage().data(), storage.nbytes());
      });
    }
  }

  // Returns the device of the results.
  std::optional<c10::Device> check_devices(const std::vector<c10::Argument>& arguments, const c10::IValue* values) const {
    std::optional<c10::Device> device, seen;
    std::optional<at::ScalarType> dtype;
    bool mixed = false;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (values[i].isDevice() && values[i].toDevice().type() == machine.type) {
        at::globalContext().lazyInitDevice(machine.type);
        device = device_at(values[i].toDevice().index());
      }
      each_tensor(values[i], [&](const at::Tensor& tensor) {
        mixed |= seen && *seen != tensor.device();
        seen = tensor.device();
        if (!on_device(tensor)) return;
        if (!device) device = seen;
        if (!dtype) dtype = tensor.scalar_type();
        if (!arguments[i].is_out()) check_input(traits_, name_, tensor, *dtype);
      });
    }
    if (traits_.no_halves) check_no_halves(name_, values);
    if (mixed && traits_.mixing != Mixing::any) {
      Operands operands;
      for (bool outputs : {true, false}) {
        for (size_t i = 0; i < arguments.size(); ++i) {
          if (arguments[i].is_out() != outputs) continue;
          each_tensor(values[i], [&](const at::Tensor& tensor) { operands.push_back({tensor, &arguments[i]}); });
        }
      }
      check_mixing(traits_.mixing, operands, traits_.method);
    }
    return device;
  }

  // The product rounds differently from the quotient, and tests that compare bits rely on it.
  static bool invert_divisor(const at::Tensor& dividend, c10::IValue& value) {
    const at::Tensor& divisor = value.toTensor();
    if (!divisor.is_cpu() || divisor.dim() > 0 || divisor.is_complex() || !dividend.is_floating_point()) return false;
    if (dividend.dim() == 0 && !divisor.unsafeGetTensorImpl()->is_wrapped_number()) return false;
    at::Tensor inverse = at::detail::empty_cpu({}, at::kDouble);
    *inverse.mutable_data_ptr<double>() = 1 / divisor.item<double>();
    inverse.unsafeGetTensorImpl()->set_wrapped_number(true);
    value = std::move(inverse);
    return true;
  }

  c10::OperatorHandle product_like(const c10::OperatorHandle& division) const {
    return c10::Dispatcher::singleton().findSchemaOrThrow(
        name_.ends_with('_') ? "aten::mul_" : "aten::mul", division.operator_name().overload_name.c_str());
  }

  static at::Generator generator_of(const c10::IValue& value, c10::Device device) {
    at::Generator generator = value.isNone() ? at::Generator() : value.toGenerator();
    if (!generator.defined()) generator = at::globalContext().defaultGenerator(device);
    TORCH_CHECK(
        generator.device().type() == machine.type, "Expected a '", machine.type,
        "' device type for generator but found '", generator.device().type(), "'");
    return generator;
  }

  void run(const c10::OperatorHandle& op, Stack* stack, size_t first, c10::Device device) const {
    // A kernel calls other operators, and nothing above the device may see those calls.
    c10::impl::ExcludeDispatchKeyGuard below(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    ResultsAreFor results(device.index());
    try {
      if (traits_.softmax) return run_softmax(op, stack, first);
      if (traits_.narrow_state && has_narrow_state(stack->data() + first)) return run_with_wide_state(op, stack, first);
      bool is_exact = !(contents.is_dry && name_.ends_with("mm"));  // a dry run checks no numbers
      if (traits_.in_float && is_exact && has_only_halves(*stack, first)) return run_in_float(op, stack, first);
      op.redispatchBoxed(host_keys_, stack);
    } catch (const c10::Error& error) {
      check_whether_the_host_lacks(traits_, name_, error.msg());
      throw;
    }
  }

  // Forward is (input, dim, half_to_float), and backward is (gradient, output, dim, input's dtype).
  void run_softmax(const c10::OperatorHandle& op, Stack* stack, size_t first) const {
    c10::IValue &input = (*stack)[first], &last = stack->back();
    at::ScalarType given = input.toTensor().scalar_type();
    bool narrows = last.isInt() && last.toScalarType() == at::kHalf && given == at::kFloat;
    if (narrows) last = given;
    if (last.isBool() && last.toBool()) {
      TORCH_CHECK(given == at::kHalf, "conversion is supported for Half type only");
      input = input.toTensor().to(at::kFloat);
      last = false;
    }
    op.redispatchBoxed(host_keys_, stack);
    if (narrows) stack->back() = stack->back().toTensor().to(at::kHalf);
  }

  // Fused Adam's lists are the parameters, their gradients, and then three of state.
  static constexpr size_t kState[] = {2, 3, 4};

  static bool has_narrow_state(const c10::IValue* values) {
    bool found = true;
    each_tensor(values[0], [&](const at::Tensor& parameter) { found &= parameter.scalar_type() == at::kFloat; });
    for (size_t list : kState) {
      each_tensor(values[list], [&](const at::Tensor& state) { found &= state.scalar_type() == at::kBFloat16; });
    }
    return found;
  }

  void run_with_wide_state(const c10::OperatorHandle& op, Stack* stack, size_t first) const {
    ResultsAreFor scratch(-1);  // a card widens each number in a register
    std::vector<std::pair<at::Tensor, at::Tensor>> copies;
    for (size_t list : kState) {
      convert_tensors((*stack)[first + list], [&](const at::Tensor& state) {
        return copies.emplace_back(state, state.to(at::kFloat)).second;
      });
    }
    op.redispatchBoxed(host_keys_, stack);
    for (const auto& [state, wide] : copies) state.copy_(wide);
  }

  // If the dtypes differ, the CPU's kernel has to refuse them.
  static bool has_only_halves(const Stack& stack, size_t first) {
    std::optional<at::ScalarType> seen;
    bool alike = true;
    for (size_t i = first; i < stack.size(); ++i) {
      each_tensor(stack[i], [&](const at::Tensor& tensor) {
        at::ScalarType real = c10::toRealValueType(tensor.scalar_type());
        alike &= tensor.layout() == c10::kStrided && !tensor.is_nested();
        if (c10::isFloatingType(real)) alike &= real == std::exchange(seen, real).value_or(real);
      });
    }
    return alike && (seen == at::kHalf || seen == at::kBFloat16);
  }

  void run_in_float(const c10::OperatorHandle& op, Stack* stack, size_t first) const {
    std::optional<at::ScalarType> half;
    for (size_t i = first; i < stack->size(); ++i) {
      convert_tensors((*stack)[i], [&](const at::Tensor& tensor) {
        if (!tensor.defined()) return tensor;
        at::ScalarType real = c10::toRealValueType(tensor.scalar_type());
        if (real != at::kHalf && real != at::kBFloat16) return tensor;
        half = real;
        return tensor.to(tensor.is_complex() ? at::kComplexFloat : at::kFloat);
      });
    }
    op.redispatchBoxed(host_keys_, stack);
    for (size_t i = first; half && i < stack->size(); ++i) {
      convert_tensors((*stack)[i], [&](const at::Tensor& result) {
        return result.to(result.is_complex() ? c10::toComplexType(*half) : *half);
      });
    }
  }

  // Whether the host waits for the device. Memory that is not pinned cannot be written later.
  bool blocks(const Crossing& crossing, bool waits_for_copy) const {
    if (traits_.shape_only) return false;
    bool found = traits_.blocks_host;
    for (const auto& [tensor, alias, written] : crossing.tensors) {
      if (!tensor.is_cpu()) continue;
      bool pageable = written && tensor.has_storage() && !PinnedMemory::get().holds(tensor.storage().data());
      found |= waits_for_copy || pageable;
    }
    return found;
  }

  void record(const Crossing& crossing, const Stack& indexing, c10::Device device, bool blocks_host) const {
    c10::SmallVector<Touch, 6> touches;
    for (const auto& [tensor, alias, written] : crossing.tensors) {
      auto touch = touch_of(tensor, written, name_.c_str());
      if (!touch && non_blocking_ && (touch = pinned_touch_of(tensor, written, name_.c_str()))) {
        touch->stream = current_stream(device.index());
        if (!blocks_host) PinnedUse::watch();
      }
      if (!touch) continue;
      if (traits_.indexes && tensor.is_same(crossing.tensors[0].tensor) && (crossing.blank || !indexing.empty())) {
        // The index of a kernel that is put off cannot be read yet.
        touch->access.bytes.unread_index = crossing.blank.has_value();
        if (!crossing.blank) apply_index(touch->access.bytes, name_, indexing);
        touch->access.atomic = traits_.atomic;
      }
      touches.push_back(*touch);
      if (CapturePtr capture = captures.of(touch->stream)) capture->note_use(tensor.storage().data(), touch->access);
    }
    ordering.step(touches, blocks_host);
  }

  c10::DispatchKeySet host_keys_;
  Traits traits_;
  std::string name_;
  Waits waits_;
  Check check_;
  std::optional<size_t> generator_, non_blocking_, svd_driver_;
};

}  // namespace rankwise
