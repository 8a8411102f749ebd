#include "serial/ranks/rounds.hpp"

#include <atomic>
#include <new>
#include <stdexcept>

#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry::detail {
namespace {

// A message ends with one of these. A failure has its kind and its error number before that.
constexpr char kSucceeded = '+';
constexpr char kFailed = '!';

std::atomic<std::optional<Failure> (*)(const std::exception_ptr&)> foreign_describer{nullptr};

[[noreturn]] void throw_failure_of(std::size_t rank, std::string_view message) {
  const auto kind = static_cast<Failure::Kind>(message[message.size() - 3]);
  const std::string text =
      concat("the save failed on rank ", rank, ": ", message.substr(0, message.size() - 3));
  switch (kind) {
    case Failure::Kind::Value:
      throw std::invalid_argument(text);
    case Failure::Kind::Type:
      throw TypeError(text);
    case Failure::Kind::Memory:
      throw OutOfMemoryError(text);
    case Failure::Kind::File:
      throw RankFileError(text, static_cast<unsigned char>(message[message.size() - 2]));
    case Failure::Kind::Skipped:
      throw SkippedSave(text);
    default:
      throw Error(text);
  }
}

}  // namespace

void set_failure_describer(std::optional<Failure> (*describer)(const std::exception_ptr&)) {
  foreign_describer = describer;
}

Failure describe_failure(const std::exception_ptr& thrown) {
  using Kind = Failure::Kind;
  if (const auto describer = foreign_describer.load()) {
    if (std::optional<Failure> failure = describer(thrown)) return *std::move(failure);
  }
  try {
    std::rethrow_exception(thrown);
  } catch (const TypeError& error) {
    return {Kind::Type, error.what()};
  } catch (const std::invalid_argument& error) {
    return {Kind::Value, error.what()};
  } catch (const SkippedSave& error) {
    return {Kind::Skipped, error.what()};
  } catch (const OutOfMemoryError& error) {
    return {Kind::Memory, error.what()};
  } catch (const std::filesystem::filesystem_error& error) {
    return {Kind::File, error.what(), error.code().value()};
  } catch (const std::exception& error) {
    return {Kind::Other, error.what()};
  } catch (...) {
    return {Kind::Other, "an exception of an unknown type"};
  }
}

void check_group(const Group& group) {
  if (group.rank < 0 || group.rank >= group.size) {
    fail<std::invalid_argument>("a group of ", group.size, " has no rank ", group.rank);
  }
  if (group.size > 1 && !group.all_gather) {
    fail<std::invalid_argument>("a group of several ranks needs an all_gather");
  }
}

std::vector<std::string> run_round(const Group& group, FunctionRef<std::string()> work) {
  if (group.size == 1) return {work()};
  std::string own;
  std::exception_ptr thrown;
  try {
    own = work() + kSucceeded;
  } catch (...) {
    thrown = std::current_exception();
    const Failure failure = describe_failure(thrown);
    own = concat(failure.message, static_cast<char>(failure.kind),
                 static_cast<char>(failure.error_number), kFailed);
  }
  std::vector<std::string> all;
  try {
    all = group.all_gather(own);
  } catch (...) {
    if (!thrown) throw;
  }
  if (thrown) std::rethrow_exception(thrown);
  if (std::ssize(all) != group.size || all[group.rank] != own) {
    fail<Error>("the group's all_gather did not return each rank's message in its place");
  }
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].size() >= 3 && all[rank].back() == kFailed) throw_failure_of(rank, all[rank]);
    if (!all[rank].ends_with(kSucceeded)) fail<Error>("rank ", rank, " is not part of this save");
    all[rank].pop_back();
  }
  return all;
}

}  // namespace devferry::detail
