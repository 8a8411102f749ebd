#include "support/machine_limits.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <string>
#include <vector>

#include "support/arithmetic.hpp"
#include "support/files.hpp"

namespace devferry::detail {
namespace {

namespace fs = std::filesystem;

enum class Version : std::uint8_t { One, Two };

std::string text_of(const fs::path& file) { return read_file(file).value_or(""); }

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> pieces;
  std::istringstream stream(text);
  for (std::string piece; std::getline(stream, piece, separator);) pieces.push_back(piece);
  return pieces;
}

bool lists(const std::string& controllers, std::string_view controller) {
  return std::ranges::count(split(controllers, ','), controller) > 0;
}

/// Decodes the octal escapes in `mountinfo`, which writes a space as `\040`.
std::string unescape(std::string text) {
  for (std::size_t at = 0; at + 3 < text.size(); ++at) {
    if (text[at] != '\\') continue;
    unsigned char code = 0;
    std::from_chars(&text[at + 1], &text[at + 4], code, 8);
    text.replace(at, 4, 1, static_cast<char>(code));
  }
  return text;
}

/// The process's cgroup, parsed from lines of `number:controllers:path`. Empty if it has none.
fs::path own_group(const std::string& memberships, Version version, std::string_view controller) {
  for (const std::string& line : split(memberships, '\n')) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() >= 3 &&
        (version == Version::Two ? fields[0] == "0" : lists(fields[1], controller))) {
      return line.substr(fields[0].size() + fields[1].size() + 2);
    }
  }
  return {};
}

/// The group's quota in CPUs, or nullopt if it has none. In that case its files say "max" or -1, or
/// are missing.
std::optional<std::int64_t> quota_of(const fs::path& group, Version version) {
  std::istringstream numbers(version == Version::Two ? text_of(group / "cpu.max")
                                                     : text_of(group / "cpu.cfs_quota_us") + ' ' +
                                                           text_of(group / "cpu.cfs_period_us"));
  std::int64_t time = 0;
  std::int64_t period = 0;
  if (!(numbers >> time >> period) || time <= 0 || period <= 0) return std::nullopt;
  return ((time - 1) / period) + 1;
}

/// The number after `key` in a file of such pairs, or else the file's first number.
std::optional<std::int64_t> number_in(const std::string& text, const std::string& key = {}) {
  const std::size_t line = ('\n' + text).find('\n' + key);
  if (line == std::string::npos) return std::nullopt;
  std::istringstream rest(text.substr(line + key.size()));
  std::int64_t number = 0;
  return rest >> number ? std::optional(number) : std::nullopt;
}

/// The bytes left under the group's limit, or nullopt if it has none.
std::optional<std::int64_t> room_in(const fs::path& group, Version version) {
  const bool is_two = version == Version::Two;
  const auto limit = number_in(text_of(group / (is_two ? "memory.max" : "memory.limit_in_bytes")));
  const auto used =
      number_in(text_of(group / (is_two ? "memory.current" : "memory.usage_in_bytes")));
  if (!limit || !used) return std::nullopt;
  const std::string statistics = text_of(group / "memory.stat");
  const std::string prefix = is_two ? "" : "total_";
  const std::int64_t cached = number_in(statistics, prefix + "active_file ").value_or(0) +
                              number_in(statistics, prefix + "inactive_file ").value_or(0);
  return *limit - std::max<std::int64_t>(*used - cached, 0);
}

/// The swap space left under the group's limit, or nullopt if it has none. Version 1 limits only
/// the sum of memory and swap.
std::optional<std::int64_t> swap_room_in(const fs::path& group, Version version) {
  const auto room = [&](const char* limit, const char* usage) -> std::optional<std::int64_t> {
    const std::optional<std::int64_t> most = number_in(text_of(group / limit));
    if (!most) return std::nullopt;
    return *most - number_in(text_of(group / usage)).value_or(0);
  };
  if (version == Version::Two) return room("memory.swap.max", "memory.swap.current");
  const auto both = room("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes");
  const auto memory = room("memory.limit_in_bytes", "memory.usage_in_bytes");
  // Without a limit, both files have a number near the largest.
  constexpr std::int64_t kUnlimited = std::int64_t{1} << 60;
  if (!both || !memory || *both > kUnlimited) return std::nullopt;
  return *both - *memory;
}

/// The least that `measure` gives for the process's group and its ancestors.
std::optional<std::int64_t> least_among_groups(
    const fs::path& root, std::string_view controller,
    std::optional<std::int64_t> (*measure)(const fs::path&, Version)) {
  const std::string memberships = text_of(root / "proc/self/cgroup");
  std::optional<std::int64_t> least;
  for (const std::string& line : split(text_of(root / "proc/self/mountinfo"), '\n')) {
    // Field 3 is the mounted group, and field 4 is the mount point. The file system type, the
    // source and the options follow a dash.
    const std::vector<std::string> fields = split(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 4) continue;
    if (dash[1] != "cgroup2" && (dash[1] != "cgroup" || !lists(dash[3], controller))) continue;
    const Version version = dash[1] == "cgroup2" ? Version::Two : Version::One;

    // A container sees only part of the hierarchy. Skip a mount that does not contain this
    // process's group.
    const fs::path below =
        own_group(memberships, version, controller).lexically_relative(unescape(fields[3]));
    if (below.empty() || std::ranges::count(below, "..") > 0) continue;
    fs::path group = root;
    const auto descend = [&](const fs::path& step) {
      group /= step;
      const std::optional<std::int64_t> found = measure(group, version);
      if (found && (!least || *found < *least)) least = found;
    };
    descend(fs::path(unescape(fields[4])).relative_path());
    std::ranges::for_each(below, descend);
  }
  return least;
}

}  // namespace

std::optional<std::int64_t> cpu_quota(const fs::path& root) {
  return least_among_groups(root, "cpu", quota_of);
}

std::optional<std::int64_t> spare_memory(const fs::path& root) {
  const std::string machine = text_of(root / "proc/meminfo");
  const std::optional<std::int64_t> available = number_in(machine, "MemAvailable:");
  if (!available) return std::nullopt;
  const auto within_groups = [&](std::int64_t kibibytes, auto measure) {
    const std::int64_t nbytes = kibibytes * kKiB;
    if (nbytes == 0) return nbytes;
    return std::clamp<std::int64_t>(least_among_groups(root, "memory", measure).value_or(nbytes), 0,
                                    nbytes);
  };
  return within_groups(*available, room_in) +
         within_groups(number_in(machine, "SwapFree:").value_or(0), swap_room_in);
}

}  // namespace devferry::detail
