#include "backends/cpu/compiler.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iterator>
#include <sstream>
#include <string_view>
#include <system_error>
#include <vector>

#include "devferry/error.hpp"
#include "support/arithmetic.hpp"
#include "support/files.hpp"
#include "support/text.hpp"

namespace devferry::detail::cpu {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

// None of these flags changes a kernel's results. Strict aliasing is off because arguments of
// different types may share memory. A loop is worth vectorizing even if it first needs many
// run-time checks for overlapping arguments. Without -fwrapv, GCC does not see through the unsigned
// casts that make index arithmetic wrap.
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

/// The words that start the compiler's command line. Empty if no compiler is installed.
Words find_compiler() {
  if (Words named = split(environment("CC")); !named.empty()) {
    return is_installed(named.front()) ? named : Words{};
  }
  for (const char* program : {"cc", "gcc", "clang"}) {
    if (is_installed(program)) return {program};
  }
  return {};
}

std::string last_error() { return std::generic_category().message(errno); }

constexpr const char* kTemporaryRemedy = "set TMPDIR to a writable folder that has room";

class TemporaryFolder {
 public:
  TemporaryFolder() {
    const std::string root = environment("TMPDIR");
    std::string pattern = (root.empty() ? "/tmp" : root) + "/devferry-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) {
      fail<CompileError>("cannot create ", pattern, ": ", last_error(), "; ", kTemporaryRemedy);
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

  /// Returns the new file's path.
  std::string write(const char* name, std::string_view text) const {
    std::string path = file(name);
    const Descriptor output(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    // A network file system may report a failed write only when a descriptor is closed.
    if (!output || !write_all(output.number(), text) ||
        close(fcntl(output.number(), F_DUPFD_CLOEXEC, 0)) != 0) {
      fail<CompileError>("cannot write ", path, ": ", last_error(), "; ", kTemporaryRemedy);
    }
    return path;
  }

  /// A line to append to an error message if the file system is nearly full, else an empty string.
  /// Not every tool reports that it ran out of space, and each removes its partial output, so the
  /// file system may no longer be completely full.
  std::string disk_full_hint() const {
    constexpr std::uint64_t kFewFiles = 8;
    struct statvfs room{};
    if (statvfs(path_.c_str(), &room) != 0) return "";
    // A file system with no fixed size or number of files gives a total of 0.
    const bool lacks_bytes = room.f_blocks != 0 && room.f_bavail * room.f_frsize < kMiB;
    const bool lacks_files = room.f_files != 0 && room.f_favail < kFewFiles;
    if (!lacks_bytes && !lacks_files) return "";
    return concat('\n', path_.parent_path().native(), " is full, or nearly; ", kTemporaryRemedy);
  }

 private:
  fs::path path_;
};

struct Outcome {
  /// The status from `waitpid`. It stays 0 if the process reaps its children automatically, and
  /// then only the compiler's output shows whether it succeeded.
  int status = 0;
  std::string log;
};

Outcome run(Words command) {
  // The log is an in-memory file, because the compiler may be failing for lack of disk space. A
  // pipe would not do: it would stay open in any child that another thread forks meanwhile.
  const Descriptor log(memfd_create("devferry-log", MFD_CLOEXEC));
  if (!log) fail<CompileError>("cannot create a log for the C compiler: ", last_error());

  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, log.number(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, log.number(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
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
  return {status, read_file(concat("/proc/self/fd/", log.number())).value_or("")};
}

/// Describes a compiler run that produced no library.
std::string describe_failure(const Outcome& outcome) {
  const auto& [status, log] = outcome;
  if (WIFSIGNALED(status)) {
    return concat(" it was killed by signal ", WTERMSIG(status), " (", strsignal(WTERMSIG(status)),
                  ")", log.empty() ? "" : "\n", log);
  }
  if (!log.empty()) return concat('\n', log);
  if (status == 0) return " it wrote no library, and printed nothing";
  return concat(" it ended with status ", WEXITSTATUS(status), ", and printed nothing");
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
  // Clang ignores GCC's flag that makes a large stack frame an error, so it gets this pragma
  // instead.
  constexpr const char* kPreamble =
      "#ifdef __clang__\n#pragma clang diagnostic error \"-Wframe-larger-than\"\n#endif\n";
  const std::string input = folder.write("kernel.c", kPreamble + source);
  const std::string output = folder.file("kernel.so");

  const Words flags =
      split(concat(kFlags, ' ', target().flags, " -Wframe-larger-than=", kMaxFrameBytes,
                   " -Werror=frame-larger-than=", kMaxFrameBytes));
  command.insert(command.end(), flags.begin(), flags.end());
  command.insert(command.end(), options.begin(), options.end());
  command.insert(command.end(), {input, "-o", output, "-lm"});
  const Outcome outcome = run(command);
  std::string binary = read_file(output).value_or("");
  if (outcome.status != 0 || binary.empty()) {
    fail<CompileError>(command.front(), " failed:", describe_failure(outcome),
                       folder.disk_full_hint());
  }
  return binary;
}

}  // namespace devferry::detail::cpu
