#pragma once

// The ranks of a save move in rounds: each does some work, and then all exchange the outcomes. So a
// failure on one rank ends the save on all of them, in the same round.

#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "devferry/checkpoint.hpp"
#include "devferry/error.hpp"
#include "support/function_ref.hpp"

namespace devferry::detail {

/// An exception, in a form that another process can throw again.
struct Failure {
  enum class Kind : std::uint8_t { Other, Value, Type, Memory, File, Skipped };

  Kind kind = Kind::Other;
  std::string message;
  int error_number = 0;  ///< For `File`.
};

Failure describe_failure(const std::exception_ptr& thrown);

/// Sets a function that describes the embedding program's exceptions, and no others.
void set_failure_describer(std::optional<Failure> (*describer)(const std::exception_ptr&));

/// A rank left a save out, because its call raised the failure of an earlier one.
class SkippedSave : public Error {
 public:
  using Error::Error;
};

/// A failure of the file system, with a message that names the rank.
class RankFileError : public std::filesystem::filesystem_error {
 public:
  RankFileError(const std::string& message, int error_number)
      : filesystem_error(message, {error_number, std::generic_category()}), message_(message) {}

  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, it is copied without throwing.
};

/// Throws `std::invalid_argument` for a group that cannot be used.
void check_group(const Group& group);

/// Runs `work`, and returns what it gave on each rank. If it threw on any, this throws on all: the
/// rank's own exception, or else one of the same kind as the first rank's that failed.
std::vector<std::string> run_round(const Group& group, FunctionRef<std::string()> work);

}  // namespace devferry::detail
