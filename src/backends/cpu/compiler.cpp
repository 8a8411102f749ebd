#include "backends/cpu/compiler.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>
#include <sstream>
#include <system_error>
#include <vector>

#include "devferry/error.hpp"
#include "support/files.hpp"
#include "support/text.hpp"

namespace devferry::detail::cpu {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

// None of these changes a result. Arguments of different types may share memory, and a loop is
// worth vectorizing even if many of them must first be checked for that. Without -fwrapv, GCC does
// not see through the unsigned casts that make index arithmetic wrap.
constexpr const char* kFlags =
    "-std=gnu11 -O3 -fPIC -shared -pipe -s -fwrapv -fno-strict-aliasing -fno-math-errno "
    "-fno-trapping-math -Werror=implicit-function-declaration "
    "--param=vect-max-version-for-alias-checks=64";

struct Target {
  const char* name;
  const char* flags;
};

Target target() {
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    return {"x86-64 avx512", "-mbmi2 -mavx512vl -mavx512bw -mavx512dq"};
  }
  return has_avx2 ? Target{"x86-64 avx2", "-mbmi2 -mavx2"} : Target{"x86-64", ""};
#else
  return {"aarch64", ""};
#endif
}

Words split(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

std::string environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

bool is_installed(const std::string& program) {
  if (program.find('/') != std::string::npos) return access(program.c_str(), X_OK) == 0;
  std::istringstream folders(std::getenv("PATH") != nullptr ? environment("PATH") : "/usr/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (access((fs::path(folder) / program).c_str(), X_OK) == 0) return true;
  }
  return false;
}

/// The start of the command line, or nothing.
Words find_compiler() {
  if (Words named = split(environment("CC")); !named.empty()) {
    return is_installed(named.front()) ? named : Words{};
  }
  for (const char* program : {"cc", "gcc", "clang"}) {
    if (is_installed(program)) return {program};
  }
  return {};
}

class TemporaryFolder {
 public:
  TemporaryFolder() {
    const std::string root = environment("TMPDIR");
    std::string pattern = (root.empty() ? "/tmp" : root) + "/devferry-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) {
      fail<CompileError>("cannot create ", pattern, ": ", std::generic_category().message(errno),
                         "; set TMPDIR to a writable folder");
    }
    path_ = pattern;
  }
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;

  std::string file(const char* name) const { return path_ / name; }

 private:
  fs::path path_;
};

/// False if it failed. Where children are reaped automatically, only its output can tell.
bool run(Words command, const std::string& log) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments.front(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail<CompileError>("cannot run the C compiler ", command.front(), ": ",
                       std::generic_category().message(error));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

}  // namespace

bool has_compiler() { return !find_compiler().empty(); }

std::string instruction_set() { return target().name; }

std::string compile(const std::string& source, std::span<const std::string> options) {
  Words command = find_compiler();
  if (command.empty()) {
    const std::string named = environment("CC");
    fail<CompileError>("no C compiler was found (",
                       named.empty() ? "PATH has no cc, gcc or clang" : "CC is '" + named + "'",
                       "); install one, or use a kernel that brings a binary for ",
                       instruction_set());
  }
  const TemporaryFolder folder;
  const std::string input = folder.file("kernel.c");
  const std::string output = folder.file("kernel.so");
  const std::string log = folder.file("log");
  // Clang ignores GCC's flag for making a large frame an error, and takes this instead.
  std::ofstream(input) << "#ifdef __clang__\n"
                          "#pragma clang diagnostic error \"-Wframe-larger-than\"\n#endif\n"
                       << source;

  const Words flags =
      split(concat(kFlags, ' ', target().flags, " -Wframe-larger-than=", kMaxFrameBytes,
                   " -Werror=frame-larger-than=", kMaxFrameBytes));
  command.insert(command.end(), flags.begin(), flags.end());
  command.insert(command.end(), options.begin(), options.end());
  command.insert(command.end(), {input, "-o", output, "-lm"});
  const bool succeeded = run(command, log);
  std::optional<std::string> binary = read_file(output);
  if (!succeeded || !binary) {
    fail<CompileError>(command.front(), " failed:\n", read_file(log).value_or(""));
  }
  return *std::move(binary);
}

}  // namespace devferry::detail::cpu
