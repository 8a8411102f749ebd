#include "devferry/plan.hpp"

#include <stdexcept>
#include <string_view>
#include <utility>

#include "array/copy_batch.hpp"
#include "array/rounds.hpp"
#include "devferry/error.hpp"
#include "support/text.hpp"

namespace devferry {
namespace detail {
namespace {

template <class Refusal>
[[noreturn]] void blame_pair(std::size_t position, const Refusal& refusal) {
  constexpr std::string_view kOfCopy = "copy: ";
  std::string_view reason = refusal.what();
  if (reason.starts_with(kOfCopy)) reason.remove_prefix(kOfCopy.size());
  fail<Refusal>("plan: pair ", position, ": ", reason);
}

PreparedCopy prepare_pair(const Plan::Pair& pair, std::size_t position, Casting casting) {
  try {
    return {pair.first, pair.second, casting};
  } catch (const TypeError& refusal) {
    blame_pair(position, refusal);
  } catch (const std::invalid_argument& refusal) {
    blame_pair(position, refusal);
  }
}

}  // namespace
}  // namespace detail

Plan::Plan(const std::vector<Pair>& pairs, Casting casting) {
  using namespace detail;
  Rounds rounds;
  std::vector<std::vector<PreparedCopy>> by_round;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    PreparedCopy copy = prepare_pair(pairs[i], i, casting);
    if (copy.is_empty()) continue;
    const std::size_t round = rounds.add(pairs[i].first, pairs[i].second);
    if (round == by_round.size()) by_round.emplace_back();
    by_round[round].push_back(std::move(copy));
  }
  auto batches = std::make_shared<std::vector<CopyBatch>>();
  batches->reserve(by_round.size());
  for (std::vector<PreparedCopy>& copies : by_round) {
    batches->emplace_back(std::exchange(copies, {}), CopyBatch::Runs::ManyTimes);
  }
  rounds_ = std::move(batches);
}

void Plan::run(const std::optional<Queue>& queue) const {
  for (const detail::CopyBatch& round : *rounds_) round.run(queue);
}

std::string Plan::explain() const {
  detail::Explanation explanation;
  for (std::size_t i = 0; i < rounds_->size(); ++i) {
    if (i > 0) explanation.add("then:");
    (*rounds_)[i].explain(explanation);
  }
  return explanation.text();
}

}  // namespace devferry
