#include "serial/ranks/plan.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "serial/format/leaves.hpp"
#include "serial/ranks/merging.hpp"
#include "serial/ranks/outline.hpp"
#include "support/arithmetic.hpp"

namespace devferry::detail {
namespace {

using Kind = OutlinedLeaf::Kind;

/// Smaller replicas are written by the first rank that has them, so that readers open few files.
constexpr std::int64_t kMinSpreadBytes = 64 * kKiB;

/// PyTorch's batch norms keep other statistics on each rank, and by convention the first rank's are
/// the model's.
bool may_differ(std::string_view name) {
  const std::string_view key = name.substr(name.rfind('.') + 1);
  return key == "running_mean" || key == "running_var" || key == "num_batches_tracked";
}

std::string describe(const OutlinedLeaf& leaf) {
  if (leaf.kind == Kind::Kernel) return "a kernel";
  return concat(leaf.kind == Kind::Shards ? "a shard of " : "", "an array of shape ", leaf.shape,
                " and dtype ", leaf.dtype.name());
}

/// What all ranks say about one name.
struct Claims {
  const OutlinedLeaf* leaf;  ///< As `first_rank` has it.
  std::size_t first_rank;
  BoxSplit boxes;                         ///< Of shards, replicas included.
  std::vector<std::size_t> holders = {};  ///< Of anything else, in order.
  /// The `OutlinedLeaf::leader`, as an index into all claims.
  std::optional<std::size_t> leader = std::nullopt;
  bool shares_memory = false;  ///< With another leaf, on any rank.
  /// Once decided: the rank that writes a whole leaf, or the shards' index in the manifest.
  std::optional<std::size_t> number = std::nullopt;
};

class Planner {
 public:
  explicit Planner(std::span<const ReportView> reports) : loads_(reports.size()) {
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      BoxCursor cursor(reports[rank].boxes);
      for (const std::size_t index : outline_of(reports[rank].outline, rank).claims) {
        Claims& claims = claims_[index];
        if (claims.leaf->kind == Kind::Shards) {
          cursor.add_next(rank, claims.boxes);
        } else {
          claims.holders.push_back(rank);
        }
      }
    }
  }

  ShardedPlan plan() && {
    merge_outlines();
    // Whole arrays go last, since they leave the most choice with which to even out the loads.
    for (Claims& claims : claims_) {
      if (claims.leaf->kind == Kind::Shards) place_shards(claims);
    }
    for (Claims& claims : claims_) {
      if (claims.leaf->kind != Kind::Shards) place_whole(claims);
    }
    plan_.manifest.splits.assign(splits_.size(), BoxSplit(Dims()));
    while (!splits_.empty()) {
      auto entry = splits_.extract(splits_.begin());
      plan_.manifest.splits[entry.mapped()] = std::move(entry.key());
    }
    check_names(plan_.manifest);
    return std::move(plan_);
  }

 private:
  struct Parsed {
    std::size_t first_rank;
    Outline outline;
    std::vector<std::size_t> claims = {};  ///< For each of its leaves.
  };

  const Parsed& outline_of(std::string_view text, std::size_t rank) {
    const auto [known, is_new] = outline_numbers_.try_emplace(text, outlines_.size());
    if (!is_new) return outlines_[known->second];
    Parsed& parsed = outlines_.emplace_back(Parsed{rank, parse_outline(text)});
    for (const OutlinedLeaf& leaf : parsed.outline.leaves) add_claim(leaf, parsed);
    return parsed;
  }

  void add_claim(const OutlinedLeaf& leaf, Parsed& parsed) {
    const auto [known, is_new] = claim_numbers_.try_emplace(leaf.name, claims_.size());
    if (is_new) claims_.push_back({&leaf, parsed.first_rank, BoxSplit(leaf.shape)});
    parsed.claims.push_back(known->second);
    Claims& claims = claims_[known->second];
    if (leaf.kind != claims.leaf->kind || leaf.shape != claims.leaf->shape ||
        leaf.dtype != claims.leaf->dtype) {
      fail<std::invalid_argument>("cannot save ", in_quotes(leaf.name), ": it is ",
                                  describe(*claims.leaf), " on rank ", claims.first_rank, ", but ",
                                  describe(leaf), " on rank ", parsed.first_rank);
    }
    if (!leaf.leader) return;
    const std::size_t leader = parsed.claims[*leaf.leader];
    if (leader != known->second) claims.shares_memory = claims_[leader].shares_memory = true;
    if (!claims.leader) claims.leaf = &leaf;  // Empty shards say nothing about the order of axes.
    // Shards are tied only if they are on every rank.
    if (claims.leader.value_or(leader) == leader) {
      claims.leader = leader;
    } else if (leaf.kind == Kind::Shards) {
      claims.leader = known->second;
    }
  }

  void merge_outlines() {
    std::vector<RankTree> trees;
    std::vector<RankTree> notes;
    for (Parsed& parsed : outlines_) {
      trees.push_back({parsed.first_rank, &parsed.outline.tree});
      notes.push_back({parsed.first_rank, &parsed.outline.notes});
      plan_.manifest.metadata.merge(parsed.outline.metadata);
    }
    plan_.manifest.tree = merge_trees(trees, OnConflict::Refuse);
    plan_.manifest.notes = merge_trees(notes, OnConflict::KeepFirst);
  }

  /// Chooses among ranks that have the same data.
  std::size_t choose(std::span<const std::size_t> holders, std::int64_t nbytes) {
    const std::size_t rank =
        nbytes < kMinSpreadBytes
            ? holders.front()
            : *std::ranges::min_element(holders, {}, [&](std::size_t one) { return loads_[one]; });
    loads_[rank] += nbytes;
    return rank;
  }

  void place_shards(Claims& claims) {
    const OutlinedLeaf& leaf = *claims.leaf;
    const Claims& leader = claims.leader ? claims_[*claims.leader] : claims;
    const bool is_tied = leader.number.has_value();
    BoxSplit split = without_replicas(std::exchange(claims.boxes, BoxSplit(Dims())),
                                      is_tied ? 0 : leaf.dtype.itemsize());
    const auto name_rank = [](std::size_t rank) { return concat("rank ", rank); };
    if (const auto fault = find_hole_or_overlap(split, name_rank)) {
      fail<std::invalid_argument>(
          "cannot save ", in_quotes(leaf.name), ": its shards ", *fault,
          loads_.size() == 1 ? "; if other processes have the rest, pass their group" : "");
    }
    ShardedManifest& manifest = plan_.manifest;
    if (is_tied) {
      manifest.ties.emplace_back(leaf.name, *leader.number);
      return;
    }
    claims.number = manifest.arrays.size();
    add_split_array(leaf, std::move(split));
  }

  void add_split_array(const OutlinedLeaf& leaf, BoxSplit split) {
    const std::size_t number = splits_.try_emplace(std::move(split), splits_.size()).first->second;
    plan_.manifest.arrays.push_back({leaf.name, number, leaf.dtype, leaf.place, leaf.axis_order});
  }

  BoxSplit without_replicas(const BoxSplit& boxes, std::int64_t itemsize) {
    const auto is_before = [&](std::size_t a, std::size_t b) {
      const SplitBox first = boxes[a];
      const SplitBox second = boxes[b];
      return std::ranges::equal(first.offset, second.offset)
                 ? std::ranges::lexicographical_compare(first.extents, second.extents)
                 : std::ranges::lexicographical_compare(first.offset, second.offset);
    };
    std::vector<std::size_t> order(boxes.size());
    std::iota(order.begin(), order.end(), 0);
    if (!std::ranges::is_sorted(order, is_before)) std::ranges::stable_sort(order, is_before);

    BoxSplit split(boxes.shape());
    std::vector<std::size_t> holders;
    for (std::size_t i = 0; i < order.size(); ++i) {
      SplitBox box = boxes[order[i]];
      holders.push_back(box.holder);
      if (i + 1 < order.size() && !is_before(order[i], order[i + 1])) continue;
      box.holder = choose(holders, checked_mul(box.size(), itemsize));
      split.add(box);
      holders.clear();
    }
    return split;
  }

  void place_whole(Claims& claims) {
    const OutlinedLeaf& leaf = *claims.leaf;
    const bool is_array = leaf.kind == Kind::Array;
    // Arrays that share memory go into one file, where they can share it again.
    const std::optional<std::size_t> with_leader = claims_[*claims.leader].number;
    if (with_leader && std::ranges::binary_search(claims.holders, *with_leader)) {
      claims.number = with_leader;
    } else {
      claims.number =
          choose(std::span(claims.holders).first(may_differ(leaf.name) ? 1 : claims.holders.size()),
                 is_array ? Layout::compact(leaf.shape, leaf.dtype.itemsize()).nbytes() : 0);
    }
    if (is_array && !claims.shares_memory && loads_.size() > kMaxOpenedAtOnce) {
      // Listed as one box, it is known from the manifest, and only its readers open its file.
      BoxSplit split(leaf.shape);
      split.add({*claims.number, Dims(leaf.shape.size()), leaf.shape});
      add_split_array(leaf, std::move(split));
    } else {
      plan_.manifest.whole.emplace_back(leaf.name, *claims.number);
    }
    // Equal kernels may have different cached binaries.
    if (is_array && claims.holders.size() > 1 && !may_differ(leaf.name))
      plan_.to_compare.insert(leaf.name);
  }

  std::deque<Parsed> outlines_;  ///< The distinct ones.
  std::unordered_map<std::string_view, std::size_t> outline_numbers_;
  std::vector<Claims> claims_;
  std::unordered_map<std::string_view, std::size_t> claim_numbers_;
  std::vector<std::int64_t> loads_;  ///< The bytes that each rank has been given so far.
  std::map<BoxSplit, std::size_t> splits_;
  ShardedPlan plan_;
};

/// Receives a name, and the box of a shard or null for a whole leaf.
using IsOwn = FunctionRef<bool(const std::string&, const Shard*)>;

Tree share_where(const Tree& tree, IsOwn is_own) {
  Tree::Dict share;
  for_each_leaf(tree, [&](const std::string& name, const Tree& leaf) {
    const auto* shards = leaf.get_if<Tree::Shards>();
    if (shards == nullptr) {
      if (is_stored_as_tensor(leaf) && is_own(name, nullptr)) share.emplace_back(name, leaf);
      return;
    }
    std::map<std::string, const Shard*> boxes;  // A rank may have one box on several devices.
    for (const Shard& shard : *shards) {
      if (shard.local.layout().size() > 0 && is_own(name, &shard))
        boxes.emplace(name_of_box(name, shard.offset), &shard);
    }
    for (const auto& [box_name, shard] : boxes)
      share.emplace_back(boxes.size() == 1 ? name : box_name, shard->local);
  });
  return share;
}

}  // namespace

ShardedPlan plan_sharded(std::span<const ReportView> reports) { return Planner(reports).plan(); }

Tree share_of(const Tree& tree, std::size_t rank, const ShardedManifest& manifest) {
  std::vector<std::set<std::string>> own_offsets(manifest.splits.size());
  for (std::size_t i = 0; i < manifest.splits.size(); ++i) {
    const BoxSplit& split = manifest.splits[i];
    for (std::size_t box = 0; box < split.size(); ++box) {
      if (split[box].holder == rank) own_offsets[i].insert(concat(split[box].offset));
    }
  }
  std::unordered_map<std::string_view, const std::set<std::string>*> offsets_by_name;
  for (const SplitArray& array : manifest.arrays)
    offsets_by_name.emplace(array.name, &own_offsets[array.split]);
  std::set<std::string_view> own_whole;
  for (const auto& [name, file] : manifest.whole) {
    if (file == rank) own_whole.insert(name);
  }
  return share_where(tree, [&](const std::string& name, const Shard* shard) {
    const auto found = offsets_by_name.find(name);
    if (found == offsets_by_name.end()) return own_whole.contains(name);
    return shard != nullptr ? found->second->contains(concat(shard->offset))
                            : !found->second->empty();
  });
}

Tree whole_share(const Tree& tree) {
  return share_where(tree,
                     [](const std::string& /*name*/, const Shard* /*shard*/) { return true; });
}

}  // namespace devferry::detail
