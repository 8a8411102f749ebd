#include "serial/io/input_file.hpp"

#include <algorithm>

namespace devferry::detail {

InputFile::InputFile(std::filesystem::path path, std::unique_ptr<Source> source)
    : path_(std::move(path)),
      source_(std::move(source)),
      local_(dynamic_cast<const LocalFile*>(source_.get())) {}

bool InputFile::is_replaced() const {
  if (local_ != nullptr) return local_->is_replaced();
  try {
    source_->confirm();
    return false;
  } catch (const FormatError&) {
    return true;
  }
}

void InputFile::read_start(std::string& start, std::int64_t nbytes) const {
  const std::int64_t known = std::ssize(start);
  nbytes = std::min(nbytes, size());
  if (nbytes <= known) return;
  start.resize(nbytes);
  source_->read(known, std::as_writable_bytes(std::span(start)).subspan(known));
}

SiblingFiles::SiblingFiles(Store& store, const InputFile& sibling)
    : store_(&store), folder_(sibling.path().parent_path()) {
  if (auto* shared = dynamic_cast<SharedStore*>(&store)) kept_store_ = shared->shared_from_this();
  if (sibling.local() == nullptr) return;
  local_folder_ = std::make_shared<const Descriptor>(open_folder_of(sibling.path()));
  if (!*local_folder_) fail_on_file("cannot open the folder of", sibling.path());
}

InputFile SiblingFiles::open(const std::string& name) const {
  const std::filesystem::path path = folder_ / name;
  if (!local_folder_) return {*store_, path};
  return {path, std::make_unique<LocalFile>(path, local_folder_, name)};
}

}  // namespace devferry::detail
