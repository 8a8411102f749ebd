#include "bindings/storage/notes.hpp"

#include <algorithm>
#include <iterator>

#include "serial/format/leaves.hpp"

namespace devferry::python {

void Notes::add_leaf(std::string_view origin, bool is_array) {
  auto known = std::ranges::find_if(origins_, [&](const Origin& other) {
    return other.is_array == is_array && other.name == origin;
  });
  if (known == origins_.end()) known = origins_.insert(known, {std::string(origin), is_array});
  ++known->count;
  leaves_.push_back(known - origins_.begin());
}

Tree Notes::finish(const Tree& tree, bool is_collective) && {
  const auto is_plain = [](const Origin& origin) {
    return origin.name == kNoOrigin || origin.name == "numpy" || origin.name == "devferry";
  };
  if (!has_objects_ && metadata_.empty() && counters_.empty() &&
      std::ranges::all_of(origins_, is_plain))
    return {};

  Origin usual;
  for (const Origin& origin : origins_) {
    if (!is_collective && origin.is_array && origin.count > usual.count) usual = origin;
  }
  const auto is_unusual = [&](const Origin& origin) {
    return origin.name != (origin.is_array ? usual.name : kNoOrigin);
  };

  Tree::Dict notes;
  if (usual.name != kNoOrigin) notes.emplace_back("arrays", usual.name);
  if (std::ranges::any_of(origins_, is_unusual)) {
    Tree::Dict others;
    auto next = leaves_.begin();
    detail::for_each_leaf(tree, [&](const std::string& name, const Tree& /*leaf*/) {
      if (const Origin& origin = origins_[*next++]; is_unusual(origin))
        others.emplace_back(name, origin.name);
    });
    notes.emplace_back("origins", std::move(others));
  }
  for (const auto& [field, by_name] :
       {std::pair("metadata", &metadata_), {"counters", &counters_}}) {
    if (by_name->empty()) continue;
    notes.emplace_back(field, Tree::Dict(std::move_iterator(by_name->begin()),
                                         std::move_iterator(by_name->end())));
  }
  return notes.empty() ? Tree() : Tree(std::move(notes));
}

}  // namespace devferry::python
