#include "threads/cpu_quota.hpp"

#include <algorithm>
#include <charconv>
#include <sstream>
#include <string>
#include <vector>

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

bool lists_cpu(const std::string& controllers) {
  return std::ranges::count(split(controllers, ','), "cpu") > 0;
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
fs::path own_group(const std::string& memberships, Version version) {
  for (const std::string& line : split(memberships, '\n')) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() >= 3 && (version == Version::Two ? fields[0] == "0" : lists_cpu(fields[1]))) {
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

}  // namespace

std::optional<std::int64_t> cpu_quota(const fs::path& root) {
  const std::string memberships = text_of(root / "proc/self/cgroup");
  std::optional<std::int64_t> least;
  for (const std::string& line : split(text_of(root / "proc/self/mountinfo"), '\n')) {
    // Field 3 is the mounted group, and field 4 is the mount point. The file system type, the
    // source and the options follow a dash.
    const std::vector<std::string> fields = split(line, ' ');
    const auto dash = std::ranges::find(fields, "-");
    if (dash - fields.begin() < 5 || fields.end() - dash < 4) continue;
    if (dash[1] != "cgroup2" && (dash[1] != "cgroup" || !lists_cpu(dash[3]))) continue;
    const Version version = dash[1] == "cgroup2" ? Version::Two : Version::One;

    // A container sees only part of the hierarchy. Skip a mount that does not contain this
    // process's group.
    const fs::path below = own_group(memberships, version).lexically_relative(unescape(fields[3]));
    if (below.empty() || std::ranges::count(below, "..") > 0) continue;
    fs::path group = root;
    const auto descend = [&](const fs::path& step) {
      group /= step;
      const std::optional<std::int64_t> quota = quota_of(group, version);
      if (quota && (!least || *quota < *least)) least = quota;
    };
    descend(fs::path(unescape(fields[4])).relative_path());
    std::ranges::for_each(below, descend);
  }
  return least;
}

}  // namespace devferry::detail
