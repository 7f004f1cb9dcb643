// Puts our functions in the place of NVIDIA's, in a process that has already loaded those.
//
// LD_PRELOAD would do that, but only for a process that is started with it. So we edit two tables of
// the dynamic linker instead: where each library has noted the functions that it imports, and where
// NVIDIA's libraries list those that they export. The second serves whatever is loaded later, and
// is what keeps a real driver, which `import torch` loads if there is one, from ever being started.
#pragma once

// A function that we lack is bound to one of these stubs. Each passes its own address on.
asm(R"(
  .pushsection .text
  .balign 16
  .hidden rankwise_stubs
rankwise_stubs:
  .rept 4096
  lea -7(%rip), %rdi
  jmp rankwise_refuse
  .balign 16
  .endr
  .popsection
)");
extern "C" char rankwise_stubs[4096][16];

namespace rankwise {

inline auto& served = *new std::unordered_map<std::string, void*>;
inline auto& lacking = *new std::vector<std::string>;  // by the number of the stub
inline thread_local int last_error = 0;
inline thread_local std::string last_gap;

inline int fail(int error) { return last_error = error; }

// Supplies a function. It need declare only the leading arguments that it uses.
template <class Function>
void serve(std::initializer_list<const char*> names, Function function) {
  for (const char* name : names) served[name] = reinterpret_cast<void*>(+function);
}

inline bool is_in(const void* address, const char* library) {
  Dl_info found;
  return dladdr(address, &found) && std::strstr(found.dli_fname, library);
}

// torch's libraries let an exception through. Other callers may be C, and get an error code.
inline int refuse(const std::string& what, const void* caller, int code = cudaErrorNotSupported) {
  if (is_in(caller, "/libtorch") || is_in(caller, "/libc10")) not_simulated(what);
  machine.note_gap(what.c_str());
  last_gap = "not simulated: " + what;
  return fail(code);
}

extern "C" __attribute__((used)) int rankwise_refuse(const char (*stub)[16]) {
  const std::string& name = lacking[stub - rankwise_stubs];
  bool launches = name.starts_with("__cuda") || name.find("LaunchKernel") != name.npos;
  constexpr int ncclInvalidUsage = 5, nvmlNotSupported = 3;
  int code = name.starts_with("nccl") ? ncclInvalidUsage : name.starts_with("nvml") ? nvmlNotSupported : cudaErrorNotSupported;
  return refuse(launches ? "custom kernels (cudaLaunchKernel)" : name, __builtin_return_address(0), code);
}

// Not those that only name a version or an error, or that note a library's kernels as it loads.
inline bool needs_a_device(std::string_view name) {
  if (name.starts_with("_ZN4c10d4Work") || name == "ncclGetErrorString") return served.contains(std::string(name));
  if (name.starts_with("cu") && name.size() > 2 && std::isupper(name[2])) return true;
  for (const char* word : {"cublas", "cudnn", "cusparse", "cufft", "cusolver", "cupti", "nccl"}) {
    if (!name.starts_with(word)) continue;
    return !name.ends_with("Version") && !name.ends_with("String") && !name.ends_with("Property");
  }
  for (const char* word : {"cuda", "nvml", "__cudaLaunch", "__cudaPush", "__cudaPop", "__cudaGetKernel"}) {
    // A name such as cuda_kernel is somebody else's.
    if (name.starts_with(word)) return word[0] == '_' || std::isupper(name.data()[4]);
  }
  return false;
}

// A suffix such as `_v2` is dropped, unless we serve that very form.
inline void* function_named(const std::string& name) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  for (const std::string& form : {name, name.substr(0, name.find('_', 4))}) {
    if (served.contains(form)) return served[form];
  }
  TORCH_CHECK(lacking.size() < std::size(rankwise_stubs), "NVIDIA's libraries have too many functions");
  lacking.reserve(std::size(rankwise_stubs));  // other threads may be reading it
  lacking.push_back(name);
  return served[name] = rankwise_stubs[lacking.size() - 1];
}

// For its log, torch's TCPStore asks DNS for the name of each peer, even of one on loopback. Hundreds
// of ranks would wait for those answers one after another.
inline int name_by_number(const sockaddr* address, socklen_t size, char* host, socklen_t host_size, char* port, socklen_t port_size, int flags) {
  return getnameinfo(address, size, host, host_size, port, port_size, flags & NI_NAMEREQD ? flags : flags | NI_NUMERICHOST);
}

class LoadedLibrary {
 public:
  explicit LoadedLibrary(const dl_phdr_info& info) : info_(info) {
    for (const Elf64_Phdr& header : headers()) {
      if (header.p_type != PT_DYNAMIC) continue;
      for (auto* entry = at<Elf64_Dyn>(header.p_vaddr); entry->d_tag != DT_NULL; ++entry) entries_[entry->d_tag] = entry->d_un.d_val;
    }
  }

  void rebind_imports() {
    // Relative relocations come first, and libtorch_cuda has a million of them.
    size_t relative = entries_[DT_RELACOUNT], all = entries_[DT_RELASZ] / sizeof(Elf64_Rela);
    for (auto relocations : {std::span(table<Elf64_Rela>(DT_RELA) + relative, all - relative),
                             std::span(table<Elf64_Rela>(DT_JMPREL), entries_[DT_PLTRELSZ] / sizeof(Elf64_Rela))}) {
      for (const Elf64_Rela& relocation : relocations) {
        const Elf64_Sym& symbol = table<Elf64_Sym>(DT_SYMTAB)[ELF64_R_SYM(relocation.r_info)];
        if (symbol.st_shndx != SHN_UNDEF) continue;
        if (needs_a_device(name_of(symbol))) {
          overwrite(at<void*>(relocation.r_offset), function_named(name_of(symbol)));
        } else if (std::string_view(name_of(symbol)) == "getnameinfo" && is_named("libtorch_cpu")) {
          overwrite(at<void*>(relocation.r_offset), reinterpret_cast<void*>(name_by_number));
        }
      }
    }
  }

  void redirect_exports() {
    for (Elf64_Sym& symbol : std::span(table<Elf64_Sym>(DT_SYMTAB), symbol_count())) {
      if (symbol.st_shndx == SHN_UNDEF || ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || !needs_a_device(name_of(symbol))) continue;
      overwrite(&symbol.st_value, reinterpret_cast<Elf64_Addr>(function_named(name_of(symbol))) - info_.dlpi_addr);
    }
  }

  bool is_named(std::string_view start) {
    return entries_.contains(DT_SONAME) && std::string_view(table<char>(DT_STRTAB) + entries_[DT_SONAME]).starts_with(start);
  }

  // The page stays writable. One that also holds code must stay executable.
  template <class T>
  void overwrite(T* place, T value) const {
    int protection = PROT_READ | PROT_WRITE;
    auto address = reinterpret_cast<uintptr_t>(place);
    for (const Elf64_Phdr& header : headers()) {
      bool holds = header.p_type == PT_LOAD && address - info_.dlpi_addr - header.p_vaddr < header.p_memsz;
      if (holds && header.p_flags & PF_X) protection |= PROT_EXEC;
    }
    make_writable(place, protection);
    *place = value;
  }

  static void make_writable(void* place, int protection = PROT_READ | PROT_WRITE) {
    auto* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(place) & -getpagesize());
    TORCH_CHECK(mprotect(page, 1, protection) == 0, "this machine forbids changes to a loaded library: ", std::strerror(errno));
  }

 private:
  std::span<const Elf64_Phdr> headers() const { return {info_.dlpi_phdr, info_.dlpi_phnum}; }

  template <class T>
  T* at(uintptr_t offset) const { return reinterpret_cast<T*>(info_.dlpi_addr + offset); }

  // The dynamic linker has made these addresses absolute, unless it could not write to them.
  template <class T>
  T* table(int tag) { return at<T>(entries_[tag] - (entries_[tag] >= info_.dlpi_addr ? info_.dlpi_addr : 0)); }

  const char* name_of(const Elf64_Sym& symbol) { return table<char>(DT_STRTAB) + symbol.st_name; }

  // Only the hash table tells. In GNU's, the last symbol ends the chain of the highest bucket.
  size_t symbol_count() {
    if (entries_.contains(DT_HASH)) return table<uint32_t>(DT_HASH)[1];
    const uint32_t *header = table<uint32_t>(DT_GNU_HASH), *buckets = header + 4 + 2 * header[2];
    const uint32_t* chains = buckets + header[0] - header[1];
    uint32_t last = *std::max_element(buckets, buckets + header[0]);
    while (last && !(chains[last] & 1)) ++last;
    return last + 1;
  }

  dl_phdr_info info_;
  std::unordered_map<int64_t, uint64_t> entries_;
};

inline void bind_loaded_libraries() {
  std::vector<dl_phdr_info> loaded;
  dl_iterate_phdr([](dl_phdr_info* info, size_t, void* all) { return static_cast<decltype(&loaded)>(all)->push_back(*info), 0; }, &loaded);
  for (const dl_phdr_info& info : loaded) {
    LoadedLibrary library(info);
    library.rebind_imports();
    for (const char* name : {"libcudart", "libcuda.so", "libnvidia-ml.so", "libnccl.so"}) {
      if (library.is_named(name)) library.redirect_exports();
    }
  }
}

}  // namespace rankwise
