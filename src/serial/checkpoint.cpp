#include "devferry/checkpoint.hpp"

#include <mutex>
#include <stdexcept>
#include <unordered_map>
#include <utility>

#include "devferry/error.hpp"
#include "layout/casting.hpp"
#include "serial/format/leaves.hpp"
#include "serial/io/local_store.hpp"
#include "serial/io/reader.hpp"
#include "support/fork.hpp"

namespace devferry {
namespace detail {

class OpenCheckpoint {
 public:
  explicit OpenCheckpoint(OpenFiles files)
      : leaves(std::move(files.contents.leaves)), metadata(std::move(files.contents.metadata)) {
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      const StoredLeaf& leaf = leaves[i];
      if (leaf.role == StoredLeaf::Role::Code) continue;
      if (!by_name.emplace(leaf.name, i).second) {
        files.shards[leaf.shard]->file.refuse("two arrays are named " + in_quotes(leaf.name));
      }
      names.push_back(leaf.name);
    }
    shards_ = std::move(files.shards);
  }

  /// The file that holds a leaf. It stays open for as long as the result is held.
  std::shared_ptr<const ShardFile> shard_of(std::size_t leaf) {
    const std::scoped_lock lock(mutex_);
    if (shards_.empty()) {
      fail<std::invalid_argument>("cannot read ", in_quotes(leaves[leaf].name),
                                  ": its checkpoint has been closed");
    }
    return shards_[leaves[leaf].shard];
  }

  void close() {
    // Closing a source may run the program's own code, so it happens after the lock is released.
    ShardFiles closing;
    const std::scoped_lock lock(mutex_);
    closing.swap(shards_);
  }

  const std::vector<StoredLeaf> leaves;
  const Metadata metadata;
  std::vector<std::string> names;
  std::unordered_map<std::string_view, std::size_t> by_name;

 private:
  Mutex mutex_;
  ShardFiles shards_;
};

}  // namespace detail

using detail::fail;

Array Checkpoint::Entry::read(const Placement& placement,
                              const std::function<void(const std::string&)>& warn,
                              const Progress& progress) const {
  return read(dtype_, placement, warn, progress);
}

Array Checkpoint::Entry::read(const DType& dtype, const Placement& placement,
                              const std::function<void(const std::string&)>& warn,
                              const Progress& progress) const {
  detail::require_cast(dtype, dtype_, Casting::Unsafe,
                       "read of " + detail::in_quotes(file_->leaves[leaf_].name));
  const std::shared_ptr<const detail::ShardFile> shard = file_->shard_of(leaf_);
  const std::size_t tensor = file_->leaves[leaf_].tensor;
  const Layout layout = layout_.compacted(Order::C, dtype.itemsize());
  Array fresh(shard->allocate(tensor, layout.nbytes(), placement, warn), dtype, layout);
  detail::read_all({{shard.get(), tensor, dtype_, layout_, fresh, true}}, progress);
  return fresh;
}

void Checkpoint::Entry::read_into(const Array& dst, const Progress& progress) const {
  read_into(dst, Casting::Equiv, progress);
}

void Checkpoint::Entry::read_into(const Array& dst, Casting casting,
                                  const Progress& progress) const {
  const detail::StoredLeaf& leaf = file_->leaves[leaf_];
  detail::require_cast(dst.dtype(), dtype_, casting,
                       "read_into of " + detail::in_quotes(leaf.name));
  if (dst.shape() != shape()) {
    fail<std::invalid_argument>("read_into: the entry of ", detail::in_quotes(leaf.name),
                                " has shape ", shape(), ", but the destination ", dst.shape());
  }
  if (dst.buffer().readonly()) {
    fail<std::invalid_argument>("read_into: the destination is read-only");
  }
  const std::shared_ptr<const detail::ShardFile> shard = file_->shard_of(leaf_);
  detail::read_all({{shard.get(), leaf.tensor, dtype_, layout_, dst}}, progress);
}

const std::vector<std::string>& Checkpoint::names() const { return file_->names; }
bool Checkpoint::contains(std::string_view name) const { return file_->by_name.contains(name); }
const Metadata& Checkpoint::metadata() const { return file_->metadata; }
void Checkpoint::close() const { file_->close(); }

Checkpoint::Entry Checkpoint::at(std::string_view name) const {
  const auto found = file_->by_name.find(name);
  if (found == file_->by_name.end()) {
    fail<std::out_of_range>("the checkpoint has no array named ", detail::in_quotes(name));
  }
  const detail::StoredLeaf& leaf = file_->leaves[found->second];
  return {file_, found->second, leaf.dtype, leaf.layout};
}

Checkpoint open(Store& store, const std::filesystem::path& path, bool verify) {
  return Checkpoint(
      std::make_shared<detail::OpenCheckpoint>(detail::open_files(store, path, verify)));
}

Checkpoint open(const std::filesystem::path& path, bool verify) {
  return open(detail::local_store(), path, verify);
}

Checkpoint open(const std::filesystem::path& path) { return open(path, true); }

}  // namespace devferry
