#include "host_compiler.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cctype>
#include <string_view>

#include "scratch_folder.hpp"

namespace cuda_double {
namespace {

constexpr std::string_view kPrelude =
#include "prelude_text.inc"
    ;

// A GPU faults on a misaligned access, so the host has to as well.
constexpr std::string_view kCodeOptions =
    "-std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti "
    "-fno-threadsafe-statics -fno-gnu-unique -fno-strict-aliasing -ffp-contract=off "
    "-fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error -fno-stack-protector "
    "-pipe -s -nostartfiles -nodefaultlibs -Wl,-z,noseparate-code -Wl,-z,max-page-size=";

struct KernelDeclaration {
  std::string name = {};
  std::string symbol = {};
  std::string launch_bounds = "0";
};

bool run_compiler(std::vector<std::string> arguments, const std::filesystem::path& log) {
  arguments.insert(arguments.begin(), HOST_COMPILER);
  std::vector<char*> pointers;
  pointers.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) pointers.push_back(argument.data());
  pointers.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  // Add the system folders, so that the compiler finds its assembler and linker even if a test has
  // emptied PATH.
  const char* inherited = std::getenv("PATH");
  std::string path = std::string("PATH=/usr/bin:/bin:") + (inherited != nullptr ? inherited : "");
  char* environment[] = {path.data(), nullptr};
  pid_t child = 0;
  const int error =
      posix_spawn(&child, HOST_COMPILER, &actions, nullptr, pointers.data(), environment);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), HOST_COMPILER);
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

std::string word_before(const std::string& text, std::size_t position) {
  const std::size_t end = text.find_last_not_of(" \t\n", position - 1) + 1;
  std::size_t begin = end;
  while (begin > 0 && (std::isalnum(text[begin - 1]) != 0 || text[begin - 1] == '_')) --begin;
  return text.substr(begin, end - begin);
}

std::size_t closing_parenthesis(const std::string& text, std::size_t open) {
  std::size_t position = open;
  for (int depth = 1; depth > 0;)
    depth += text.at(++position) == '(' ? 1 : -(text[position] == ')');
  return position;
}

/// Whether the declaration at `position` is marked `extern "C"`, directly or by an enclosing block.
bool has_c_linkage(const std::string& text, std::size_t position) {
  for (std::size_t at = text.find("extern \"C\""); at < position;
       at = text.find("extern \"C\"", at + 1)) {
    std::size_t end = text.find_first_of("{;", at);
    for (int depth = text.at(end) == '{' ? 1 : 0; depth > 0;) {
      end = text.find_first_of("{}", end + 1);
      depth += text.at(end) == '{' ? 1 : -1;
    }
    if (end > position) return true;
  }
  return false;
}

/// Finds the `__global__` functions in preprocessed source. A function with C++ linkage gets a
/// symbol that starts like its real mangled name.
std::vector<KernelDeclaration> find_kernels(const std::string& text) {
  std::vector<KernelDeclaration> kernels;
  for (std::size_t at = text.find("__global__"); at != std::string::npos;
       at = text.find("__global__", at + 1)) {
    KernelDeclaration kernel;
    std::size_t open = text.find('(', at);
    while (open != std::string::npos && (kernel.name = word_before(text, open)).starts_with("__")) {
      const std::size_t close = closing_parenthesis(text, open);
      if (kernel.name == "__launch_bounds__") {
        kernel.launch_bounds = text.substr(open + 1, close - open - 1);
      }
      open = text.find('(', close);
    }
    kernel.symbol = has_c_linkage(text, at)
                        ? kernel.name
                        : "_Z" + std::to_string(kernel.name.size()) + kernel.name + "v";
    kernels.push_back(kernel);
  }
  return kernels;
}

std::string kernel_table(const std::vector<KernelDeclaration>& kernels) {
  std::string text =
      "\nextern \"C\" __attribute__((visibility(\"default\")))\n"
      "const cuda_double::KernelEntry cuda_double_kernels[] = {\n";
  for (const KernelDeclaration& kernel : kernels) {
    const std::string entry = "cuda_double::Entry<" + kernel.name + ">::";
    text.append("{\"").append(kernel.symbol).append("\", ").append(entry).append("run<>, ");
    text.append(entry).append("kParameters, cuda_double::first_of(");
    text.append(kernel.launch_bounds).append(")},\n");
  }
  return text + "{}};\n";
}

/// Makes each `extern __shared__ T name[];` another name for the module's dynamic shared memory.
void bind_dynamic_shared(std::string& text) {
  constexpr std::string_view kDeclaration = "extern __shared__";
  for (std::size_t at = 0; (at = text.find(kDeclaration, at)) != std::string::npos;) {
    text.replace(at, kDeclaration.size(), "extern");
    text.insert(text.find(';', at), " asm(\"cuda_double_dynamic_shared\")");
  }
}

/// Compiles preprocessed source, or takes the result from the cache.
std::string build(const std::string& text, const ScratchFolder& scratch) {
  const std::string options = std::string(kCodeOptions) + std::to_string(getpagesize());
  const auto cached = std::filesystem::path(CACHE_FOLDER) /
                      std::to_string(std::hash<std::string>()(options + text));
  if (!std::filesystem::exists(cached)) {
    std::vector<std::string> arguments;
    std::istringstream words(options);
    for (std::string word; words >> word;) arguments.push_back(word);
    arguments.insert(arguments.end(), {scratch.write("module.cpp", text), "-lm", "-lc", "-lgcc",
                                       "-o", scratch.file("module.so")});
    if (!run_compiler(arguments, scratch.file("log"))) return {};
    std::filesystem::rename(scratch.file("module.so"), cached);
  }
  return read_file(cached);
}

}  // namespace

HostModule compile_for_host(const std::string& source,
                            const std::vector<std::string>& preprocessor_options) {
  std::filesystem::create_directories(CACHE_FOLDER);
  const ScratchFolder scratch(CACHE_FOLDER);
  // Like NVRTC, preprocess without the host's macros and headers.
  std::vector<std::string> arguments = {"-E", "-undef", "-nostdinc", "-w", "-std=c++17"};
  arguments.insert(arguments.end(), preprocessor_options.begin(), preprocessor_options.end());
  arguments.insert(arguments.end(),
                   {scratch.write("source.cpp", "#line 1 \"kernel.cu\"\n" + source), "-o",
                    scratch.file("source.ii")});
  HostModule module;
  if (run_compiler(arguments, scratch.file("log"))) {
    std::string text = read_file(scratch.file("source.ii"));
    text.erase(0, text.find("# 1 \"kernel.cu\""));  // The scratch path would defeat the cache.
    bind_dynamic_shared(text);
    const auto kernels = find_kernels(text);
    for (const KernelDeclaration& kernel : kernels) module.kernels.push_back(kernel.symbol);
    module.shared_object = build(std::string(kPrelude) + text + kernel_table(kernels), scratch);
  }
  module.log = read_file(scratch.file("log"));
  return module;
}

}  // namespace cuda_double
