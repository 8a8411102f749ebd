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

}  // namespace devferry::detail
