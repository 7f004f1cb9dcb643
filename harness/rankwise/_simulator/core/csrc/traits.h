// How an operator's kernel on a device differs from the CPU's, as operators.py lists it.
#pragma once

namespace rankwise {

struct Traits {
  Mixing mixing = Mixing::same;
  std::string method;            // the name of its kernel, in the message about mixed devices
  std::string refuses_integers;  // the name of its kernel, in the message about dtypes
  std::string nondeterministic;  // the name of its kernel, in the message about determinism
  bool composite = false;        // its composite kernel would ask for a vendor's library
  bool checks_devices = false;   // its composite kernel serves, but for the check of devices
  bool host_only = false;        // a real device has no kernel either
  bool shape_only = false;       // it touches no element
  bool describes = false;        // it returns a tensor's description, which is kept on the host
  bool blocks_host = false;      // it waits for its stream
  bool indexes = false;          // it touches only the elements of its first tensor that an index names
  bool atomic = false;           // it changes those elements with atomic instructions
  bool softmax = false;          // it may take halves and give floats
  bool reciprocal = false;       // it divides by a CPU scalar by multiplying
  bool in_float = false;         // the CPU's kernel takes no halves, or is many times slower on them
  bool more_dtypes = false;      // the CPU's kernel lacks other dtypes too
  bool no_halves = false;        // it lacks float16 and bfloat16, which the CPU's kernel has
  bool one_dtype = false;        // its weights must have the dtype of its input
  bool narrow_state = false;     // it takes an optimizer's state in bfloat16 for parameters in float32
};

// Those of one overload of each operator, for the traits that all its overloads share.
inline auto& traits_by_name = *new std::unordered_map<std::string, Traits>;

// A line for each operator: its name, its rule for mixing, its kernel's name, and then flags.
inline std::unordered_map<std::string, Traits> read_traits(const char* text) {
  std::unordered_map<std::string, Traits> table;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string name, rule;
    words >> name >> rule;
    Traits& traits = table[name];
    traits.mixing = mixing_named(rule);
    words >> traits.method;
    for (std::string flag; words >> flag;) {
      traits.composite |= flag == "composite";
      traits.checks_devices |= flag == "checks_devices";
      traits.host_only |= flag == "host_only";
      traits.shape_only |= flag == "shape_only";
      traits.describes |= flag == "describes";
      traits.blocks_host |= flag == "blocks_host";
      traits.indexes |= flag == "indexes";
      traits.atomic |= flag == "atomic";
      traits.softmax |= flag == "softmax";
      traits.reciprocal |= flag == "reciprocal";
      traits.in_float |= flag == "in_float";
      traits.more_dtypes |= flag == "more_dtypes";
      traits.no_halves |= flag == "no_halves";
      traits.one_dtype |= flag == "one_dtype";
      traits.narrow_state |= flag == "narrow_state";
      if (flag == "refuses_integers") words >> traits.refuses_integers;
      if (flag == "nondeterministic") words >> traits.nondeterministic;
    }
  }
  return table;
}

// Refuses an input that the CPU's kernel would take, and the device's does not.
inline void check_input(const Traits& traits, const std::string& name, const at::Tensor& tensor, at::ScalarType first) {
  at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(
      !traits.host_only, "Could not run '", name, "' with arguments from the '", machine.name(), "' backend.");
  TORCH_CHECK_NOT_IMPLEMENTED(
      traits.refuses_integers.empty() || !c10::isIntegralType(dtype, true) || tensor.numel() == 0, '"',
      traits.refuses_integers, "\" not implemented for '", c10::toString(dtype), "'");
  TORCH_CHECK(!traits.one_dtype || dtype == first, "expected scalar type ", first, " but found ", dtype);
  // The CPU's kernel would crash on a storage that was freed by resizing it, as FSDP does.
  TORCH_CHECK(
      traits.shape_only || !tensor.has_storage() || tensor.storage().data() || tensor.numel() == 0 ||
          tensor._is_zerotensor(),
      machine.name(), " error: an illegal memory access was encountered: ", name,
      " was given a tensor whose storage has been resized to 0");
}

// A failure that is only the CPU's is no fault of the test.
inline void check_whether_the_host_lacks(const Traits& traits, const std::string& name, std::string_view message) {
  constexpr std::string_view lacking = "not implemented for '";
  if (size_t at = message.find(lacking); at != message.npos) {
    std::string_view dtype = message.substr(at + lacking.size());
    dtype = dtype.substr(0, dtype.find('\''));
    if (traits.more_dtypes || dtype.ends_with("Half") || dtype == "BFloat16" || dtype.starts_with("Float8")) {
      not_simulated(name + " on " + std::string(dtype) + ", for which the CPU has no kernel");
    }
  }
  for (const char* words : {"not implemented on the CPU", "on CPU does not support", "compiling PyTorch with MKL"}) {
    if (message.find(words) != message.npos) not_simulated(name + " (" + std::string(message) + ")");
  }
}

}  // namespace rankwise
